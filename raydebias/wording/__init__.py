"""Puts findings and verdicts into sentences, for the terminal and the pages alike. It computes nothing."""
