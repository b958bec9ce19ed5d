"""What to fit, the one path that fits it, and the `Fit` and `Summary` that users hold."""
