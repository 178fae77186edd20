"""One file for each debiasing method."""
