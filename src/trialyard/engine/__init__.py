"""Runs searches: checks a config, starts the manager, and runs its trials on a back end."""
