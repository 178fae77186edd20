"""One job from start to end: its data, its training, its scores and its saved model."""
