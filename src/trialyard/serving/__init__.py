"""Export a search's best model, load a bundle, and write, score or serve its predictions."""
