"""What a `Fit` can be asked about its predictors: contrasts, tests and its equation."""
