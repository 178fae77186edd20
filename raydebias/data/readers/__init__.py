"""One reader for each layout. `choose` picks among them."""
