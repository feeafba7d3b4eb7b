# nnictl create --config experiments/small_cnn.yml
# The optimiser's settings for a small CNN on MNIST.
experimentName: small_cnn
searchSpaceFile: ../search_spaces/small_cnn.json
trialCodeDirectory: ..
trialCommand: trialyard-exec trials/small_cnn.py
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
