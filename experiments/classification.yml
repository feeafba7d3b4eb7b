# nnictl create --config experiments/classification.yml
# The width, learning rate and batch size of a Lightning classifier on Fashion-MNIST.
experimentName: classification
searchSpaceFile: ../search_spaces/classification.json
trialCodeDirectory: ..
trialCommand: trialyard-exec evaluators/classification.py
trialConcurrency: 2
maxTrialNumber: 10
tuner:
  className: trialyard.search.Tuner
  classArgs:
    optimize_mode: maximize
    seed: 0
assessor:
  className: trialyard.search.Assessor
  classArgs:
    optimize_mode: maximize
trainingService:
  platform: local
