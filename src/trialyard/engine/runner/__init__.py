"""Starts a search, follows it in the foreground, and ends all that it started."""
