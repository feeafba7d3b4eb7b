"""How a trial process starts."""
