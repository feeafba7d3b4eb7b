"""Exports a search's best model, loads a bundle, and writes its predictions."""
