# trialyard run config.yml
experimentName: tune parcels.csv
searchSpaceFile: search_space.json
trialCommand: trialyard-exec -m trialyard.tables.trial prepared_table --seconds 1.4
trialConcurrency: 2
maxExperimentDuration: 5s
tuner:
  className: trialyard.search.Tuner
  classArgs:
    optimize_mode: maximize
    seed: 0
    initial_points:
    - model:
        _name: linear
        l2: 1.0
    - model:
        _name: boosted
        trees: 100
        learning_rate: 0.1
        leaves: 31
        min_leaf: 20
        feature_share: 1.0
        l2: 0.001
    - model:
        _name: network
        width: 64
        layers: 2
        epochs: 30
        learning_rate: 0.003
        l2: 0.05
    - model:
        _name: forest
        splits: random
        min_leaf: 1
        feature_share: 0.4
    - model:
        _name: boosted
        trees: 120
        learning_rate: 0.05
        leaves: 6
        min_leaf: 10
        feature_share: 0.4
        l2: 1.0
    - model:
        _name: forest
        splits: best
        min_leaf: 2
        feature_share: 0.3
    - model:
        _name: linear
        l2: 20.0
    - model:
        _name: network
        width: 128
        layers: 1
        epochs: 40
        learning_rate: 0.003
        l2: 0.1
assessor:
  className: trialyard.search.Assessor
  classArgs:
    optimize_mode: maximize
trainingService:
  platform: local
