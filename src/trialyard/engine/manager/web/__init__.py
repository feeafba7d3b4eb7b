"""NNI's REST routes and web UI, as the manager serves them."""
