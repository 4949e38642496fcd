"""From subscripts and operands to pairwise steps, and their evaluation."""
