"""Uses a saved model, with no Ray, no network and no training data."""
