"""The table of images: how it is read, decoded and split, and what a network takes of it."""
