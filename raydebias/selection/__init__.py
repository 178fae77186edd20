"""How runs are scored, pruned and compared, and which model is recommended."""
