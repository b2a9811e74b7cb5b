"""Check that a worker is the cell that was named, and fit to run the next test."""
