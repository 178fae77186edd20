"""Where jobs run: a private local Ray, a cluster, Ray Train workers, Ray Jobs."""
