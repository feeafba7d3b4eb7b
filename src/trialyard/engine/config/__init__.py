"""Reads, checks and writes experiment configs."""

# The keys of a search's two limits, and the names by which a config asks for our own algorithms.
TRIALS, TIME = "maxTrialNumber", "maxExperimentDuration"
TUNER, ASSESSOR = "trialyard.search.Tuner", "trialyard.search.Assessor"
