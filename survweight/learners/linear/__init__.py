"""Logistic regression, and the linear predictor that the GAM and MARS share with it."""
