# nnictl create --config experiments/networks.yml
# Which network suits Fashion-MNIST, and with which of its own options.
experimentName: networks
searchSpaceFile: ../search_spaces/networks.json
trialCodeDirectory: ..
trialCommand: trialyard-exec trials/networks.py
trialConcurrency: 2
maxTrialNumber: 24
tuner:
  name: TPE
  classArgs:
    optimize_mode: maximize
trainingService:
  platform: local
