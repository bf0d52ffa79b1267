"""The GPU back end: Triton kernels, cuBLAS for the base matmuls, and CUDA graphs.

Shapes of the model are compile-time constants and nothing else is, so a model compiles a handful of kernels once.
"""

from polyrank.kernels.triton.launch.attention import AttentionLauncher
from polyrank.kernels.triton.launch.experts import ExpertsLauncher
from polyrank.kernels.triton.launch.lora import LoraLauncher
from polyrank.kernels.triton.launch.recurrent import RecurrentLauncher
from polyrank.kernels.triton.launch.rowwise import RowwiseLauncher
from polyrank.kernels.triton.launch.sampling import SamplingLauncher


class TritonKernels(
    LoraLauncher, AttentionLauncher, ExpertsLauncher, RecurrentLauncher, RowwiseLauncher, SamplingLauncher
):
    name = "triton"
