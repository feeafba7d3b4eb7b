# nnictl create --config experiments/classification.yml
# The width, learning rate and batch size of a Lightning classifier on Fashion-MNIST.
experimentName: classification
searchSpaceFile: ../search_spaces/classification.json
trialCodeDirectory: ..
trialCommand: trialyard-exec evaluators/classification.py
trialConcurrency: 2
maxTrialNumber: 10
tuner:
  name: TPE
  classArgs:
    optimize_mode: maximize
    seed: 0
    tpe_args:
      n_startup_jobs: 6
trainingService:
  platform: local
