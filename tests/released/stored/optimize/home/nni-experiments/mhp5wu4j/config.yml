experimentName: stored
searchSpace:
  x:
    _type: choice
    _value:
    - 1
    - 2
    - 3
    - 4
    - 5
trialCodeDirectory: @LAB@
trialConcurrency: 1
maxTrialNumber: 2
tuner:
  className: trialyard.search.Tuner
  classArgs:
    optimize_mode: maximize
    seed: 0
assessor:
  className: trialyard.search.Assessor
trainingService:
  platform: local
trialCommand: trialyard-exec -m trialyard.sweep.function_trial @LAB@/home/nni-experiments/mhp5wu4j/function.pickle --metric=score --seed=0
