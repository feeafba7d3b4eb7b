"""Reads, checks and writes experiment configs."""

# The keys of a search's limits, and the names by which a config asks for our own algorithms.
TRIALS, TIME, JOBS = "maxTrialNumber", "maxExperimentDuration", "trialConcurrency"
TUNER, ASSESSOR = "trialyard.search.Tuner", "trialyard.search.Assessor"
