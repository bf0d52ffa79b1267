"""The host's side of the Triton kernels: their grids, constants and scratch. Each class has one group of kernels."""
