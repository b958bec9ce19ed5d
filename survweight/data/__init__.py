"""Follow-up, targets, and the rows of an analysis."""
