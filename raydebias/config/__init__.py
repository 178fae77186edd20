"""The space file: reading, checking and resolving it into a plan."""
