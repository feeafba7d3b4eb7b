# nnictl create --config experiments/fashion.yml
# The width, learning rate and momentum of a perceptron on Fashion-MNIST.
experimentName: fashion
searchSpaceFile: ../search_spaces/fashion.json
trialCodeDirectory: ..
trialCommand: trialyard-exec trials/fashion.py
trialConcurrency: 2
maxTrialNumber: 40
tuner:
  className: trialyard.search.Tuner
  classArgs:
    optimize_mode: maximize
assessor:
  className: trialyard.search.Assessor
  classArgs:
    optimize_mode: maximize
trainingService:
  platform: local
