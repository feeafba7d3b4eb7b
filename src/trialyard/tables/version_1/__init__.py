"""Reads the bundles and prepared tables of version 1, which hold scikit-learn's own objects."""
