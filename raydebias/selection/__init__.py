"""Selects models without bias labels: proxies, cues, their findings, objectives, and the recommendation."""
