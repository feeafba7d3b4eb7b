# nnictl create --config experiments/mnist_cnn.yml
# A grid of batch size by learning rate. Select trials in the UI and press TensorBoard.
experimentName: mnist_cnn
searchSpaceFile: ../search_spaces/mnist_cnn.json
trialCodeDirectory: ..
trialCommand: trialyard-exec trials/mnist_cnn.py
trialConcurrency: 2
maxTrialNumber: 9
tuner:
  name: GridSearch
  classArgs:
    optimize_mode: maximize
trainingService:
  platform: local
