"""Reads experiments from their folders, with no server, and keeps those folders in order."""
