"""The one training loop, with checkpoints, cached first stages, frozen features and heads trained at once."""
