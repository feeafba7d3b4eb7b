"""Bundles: a trained model as a folder that can be moved, and that holds no code."""
