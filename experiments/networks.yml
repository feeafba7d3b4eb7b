# nnictl create --config experiments/networks.yml
# Which network suits Fashion-MNIST, and with which of its own options.
experimentName: networks
searchSpaceFile: ../search_spaces/networks.json
trialCodeDirectory: ..
trialCommand: trialyard-exec trials/networks.py
trialConcurrency: 2
maxTrialNumber: 24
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
