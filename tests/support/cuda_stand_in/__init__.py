"""A stand-in for CUDA's runtime, driver and cuBLAS that poses as two H100s. It is not a GPU: its kernels do nothing.

Real torch and Triton run on it. They check devices, allocate, compile for sm_90 and capture graphs, and it counts what
they ask for and refuses what a capture would refuse. It shows nothing about speed, races, NCCL or cuDNN.

With `--values`, each torch operation is repeated on the CPU over the same bytes, and Triton kernels are interpreted
instead of compiled, so that results are right:

    python -m tests.support.cuda_stand_in [--values] COMMAND...
"""
