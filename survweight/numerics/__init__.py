"""Array routines that know nothing of formulas, censoring or learners."""
