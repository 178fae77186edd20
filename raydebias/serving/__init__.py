"""A saved model at work: predictions, heat maps and export."""
