"""The manager: one process that runs a search, stores it, and answers NNI's routes."""
