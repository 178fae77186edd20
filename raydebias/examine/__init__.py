"""What the images show before any search: cues, reliance, and a proxy's findings."""
