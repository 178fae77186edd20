"""Losses, pairing, mixing and metrics as pure tensor functions."""
