"""From a file to its pixels, and what the cache keeps of them."""
