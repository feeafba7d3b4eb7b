"""Tune PyTorch and Lightning models on NNI, with true results and fast trials."""
