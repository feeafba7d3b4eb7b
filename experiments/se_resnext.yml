# nnictl create --config experiments/se_resnext.yml
# SE-ResNeXt's depth, learning rate and weight decay on Flowers-102. Slow without a GPU.
experimentName: se_resnext
searchSpaceFile: ../search_spaces/se_resnext.json
trialCodeDirectory: ..
trialCommand: trialyard-exec trials/se_resnext.py
trialConcurrency: 1
maxTrialNumber: 8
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
