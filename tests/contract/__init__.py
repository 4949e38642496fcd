"""`contract` and the functions beside it: notation, types, options and errors."""
