# nnictl create --config experiments/digits.yml
# The Fashion trial on scikit-learn's digits: quick, and needs no download.
experimentName: digits
searchSpaceFile: ../search_spaces/digits.json
trialCodeDirectory: ..
trialCommand: trialyard-exec trials/fashion.py --dataset digits --epochs 20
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
