"""Turn a user's table into the folder that trials read.

`dataset` finds the target, the columns and the splits, and `writing` encodes and stores the rows.
"""
