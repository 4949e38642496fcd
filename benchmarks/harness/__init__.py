"""What the suites share: their options, timing, checks and tables."""

from benchmarks.harness.report import Report
from benchmarks.harness.suite import Options, Suite, overridden

__all__ = ["Options", "Report", "Suite", "overridden"]
