"""The ideas that every part shares: objective, space, status and layout. No heavy import."""
