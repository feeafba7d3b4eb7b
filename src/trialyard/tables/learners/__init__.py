"""Fitted models as they are stored and predict. None needs scikit-learn or torch."""
