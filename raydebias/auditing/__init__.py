"""A look at the data before any search: its faults, its plain cues, and a page on which to correct it."""
