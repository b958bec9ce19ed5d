"""Censoring models, the choice among them, and the responses that they give."""
