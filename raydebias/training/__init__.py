"""The one training loop, with evaluation, checkpoints and cached first stages."""
