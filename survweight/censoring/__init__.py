"""Censoring curves, the weights that follow from them, and their part in standard errors."""
