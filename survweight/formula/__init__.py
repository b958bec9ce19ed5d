"""R formulas: from text and a data frame to an outcome and a design matrix."""
