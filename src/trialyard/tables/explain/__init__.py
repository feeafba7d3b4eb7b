"""Explain a table's model: which columns matter, how they act, and how new rows have drifted."""
