"""The programs and the tensors that the suites time."""
