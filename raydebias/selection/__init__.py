"""Picks models without bias labels: proxies, folds, which proxies to trust, objectives, and the pick."""
