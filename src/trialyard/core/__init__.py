"""What every other package shares: the objective, the space, errors, files and access rules."""
