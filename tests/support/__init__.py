"""Real ranks, small models, and oracles that share no code with the package."""
