experimentName: stored
searchSpace:
  arg2:
    _type: randint
    _value:
    - 1
    - 7
trialCodeDirectory: @LAB@
trialConcurrency: 1
maxTrialNumber: 30
tuner:
  className: trialyard.search.Tuner
  classArgs:
    optimize_mode: maximize
    seed: 0
assessor:
  className: trialyard.search.Assessor
trainingService:
  platform: local
trialCommand: trialyard-exec -m trialyard.sweep.command_trial --metric=acc --seed=0 -- python train.py 'int(1,6)' '{trial_dir}'
