# nnictl create --config experiments/diabetes.yml
# The width and optimiser of a Lightning regressor on the diabetes data, for the lowest MSE.
experimentName: diabetes
searchSpaceFile: ../search_spaces/diabetes.json
trialCodeDirectory: ..
trialCommand: trialyard-exec evaluators/diabetes.py
trialConcurrency: 2
maxTrialNumber: 20
tuner:
  className: trialyard.search.Tuner
  classArgs:
    optimize_mode: minimize
    seed: 0
assessor:
  className: trialyard.search.Assessor
  classArgs:
    optimize_mode: minimize
trainingService:
  platform: local
