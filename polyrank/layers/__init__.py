"""The blocks that a model is composed of. They call kernels, and know nothing of checkpoints."""
