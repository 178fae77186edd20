"""Classifiers that take the shortcut, so that their errors are the conflicts."""
