"""`trialyard tune` on a table, as scikit-learn estimators."""
