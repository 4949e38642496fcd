"""From subscripts and shapes to a list of pairwise steps."""
