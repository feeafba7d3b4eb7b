"""Machine learning on a table that `sheets` has read. Nothing here imports torch.

`prepare` encodes the folds, `trial` fits one model on them, `selection` exports the best model or
ensemble, and `model` predicts with it.
"""
