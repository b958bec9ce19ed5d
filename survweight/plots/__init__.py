"""Plots. Matplotlib is imported when the first is drawn."""
