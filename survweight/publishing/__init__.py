"""A fitted model as arithmetic, written out as text, LaTeX, Python or R."""
