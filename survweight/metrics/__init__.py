"""Statistics of predicted risks: arrays in, records out."""
