"""One adapter for each outside library."""
