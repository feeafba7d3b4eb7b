# nnictl create --config experiments/diabetes.yml
# The width and optimiser of a Lightning regressor on the diabetes data, for the lowest MSE.
experimentName: diabetes
searchSpaceFile: ../search_spaces/diabetes.json
trialCodeDirectory: ..
trialCommand: trialyard-exec evaluators/diabetes.py
trialConcurrency: 2
maxTrialNumber: 20
tuner:
  name: TPE
  classArgs:
    optimize_mode: minimize
    seed: 0
    tpe_args:
      n_startup_jobs: 6
trainingService:
  platform: local
