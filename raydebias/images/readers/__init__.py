"""One reader for each layout of a user's data."""
