"""Every path and format of the output folder and the cache."""
