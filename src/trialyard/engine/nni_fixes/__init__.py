"""Every repair of NNI 3.0. Nothing else may touch its private names."""
