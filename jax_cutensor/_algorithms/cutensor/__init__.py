"""cuTENSOR's dense contraction."""
