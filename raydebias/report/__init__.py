"""Tables, plots and pages, made from an output folder alone."""
