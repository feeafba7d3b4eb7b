"""Search spaces and scores."""
