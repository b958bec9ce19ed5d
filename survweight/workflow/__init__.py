"""Choosing and validating models: loops over the one fitting path."""
