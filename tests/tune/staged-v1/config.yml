# trialyard run config.yml
experimentName: tune digits
searchSpaceFile: search_space.json
trialCommand: trialyard-exec -m trialyard.tune.image_trial --recipe=1 --dataset=digits --metric=log-loss --seed=0 --device=cpu
trialConcurrency: 1
tuner:
  className: trialyard.tune.tuner.StagedTuner
  classArgs:
    optimize_mode: minimize
    seed: 0
    initial_points:
    - {lr: 0.1, smoothing: 0.1, shift: 0, flip: false}
    short_trials: 3
    short: {seconds: 600, width: 8, share: 0.5, batch_size: 32, epochs: 1}
    long: {seconds: 600, width: 16, share: 1, batch_size: 32, epochs: 4}
trainingService:
  platform: local
