"""What a sweep and the evaluators read from a running Lightning Trainer, of either package."""
