"""`trialyard tune`: from a table or images to a tuned model, within a budget."""
