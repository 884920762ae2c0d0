"""USD particles, through the optional usd-core package."""
