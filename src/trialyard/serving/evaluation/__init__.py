"""`trialyard evaluate`: the scores of a bundle on new labelled data."""
