"""Machine learning on a table that `data.sheets` has read.

`prepare` splits and encodes the rows into a folder, which `prepared` reads. Each `trial`
cross-validates one model of `families`. `selection` exports an `ensemble` of the trials, `model`
predicts with it, and `explain` tells why. Only the training of a network imports torch.
"""
