"""Risk sets, Kaplan-Meier and Cox regression with their influence, for any kind of event."""
