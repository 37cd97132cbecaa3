"""A run's checkpoints: their order, the search for the one to resume, retention and pending saves."""
