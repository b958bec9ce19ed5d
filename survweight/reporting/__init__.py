"""The HTML report, and the text of its methods."""
