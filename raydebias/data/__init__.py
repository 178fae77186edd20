"""Data sources, decoded once into arrays that trials share."""
