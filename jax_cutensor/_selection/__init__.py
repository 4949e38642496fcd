"""Which route runs a pair, and with which plan."""
