"""Facts about other programs, each stated once."""
