"""Exports a search's best model, loads a bundle, and writes or serves its predictions."""
