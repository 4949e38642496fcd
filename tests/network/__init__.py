"""Networks of many operands: parsing, paths, slices and exponents."""
