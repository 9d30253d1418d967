"""Run a model at many orientations and merge its outputs, in plain PyTorch."""
