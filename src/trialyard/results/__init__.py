"""Reading experiments from their folders, with no server and without changing them."""
