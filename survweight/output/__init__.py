"""Plots, reports and saved models."""
