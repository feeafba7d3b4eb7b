"""`trialyard.optimize`, the search over a Python function.

`search` starts it, `space` reads its space, and `pickling` sends the function to its trials. An
Optuna objective has no space, and asks an `optuna_trial` for its parameters.
"""
