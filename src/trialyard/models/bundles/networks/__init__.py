"""Saves a torch network as a bundle, and rebuilds it to predict."""
