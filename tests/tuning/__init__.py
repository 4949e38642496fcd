"""The choice among the algorithms, by rule and by measurement, and its cache."""
