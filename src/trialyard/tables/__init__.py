"""Machine learning on a table that `sheets` has read. Only training a network imports torch.

`prepare` encodes the rows, `trial` cross-validates one model of `families`, `selection` exports an
ensemble of the trials, and `model` predicts with it.
"""
