"""R-style clinical risk prediction from censored follow-up and for rare events."""
