"""From predictions to the summaries that users hold. Nothing here knows how a model was fitted."""
