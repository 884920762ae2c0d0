"""What every writer shares: which files it may replace, the lock on an output, and the record of its origin."""
