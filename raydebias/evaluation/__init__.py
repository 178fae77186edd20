"""A saved model against labelled images: its scores, its worst mistakes and its heat maps."""
