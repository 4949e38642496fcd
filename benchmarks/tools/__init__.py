"""Commands that print no table: the plots, and the fit of the cost models."""
