"""Compiles every Triton launch of real models' layers for real GPUs, and prints what each needs, as JSON lines.

Its arguments are the architectures; all but the last get only the first layer and matrix, and the FP8 cache. It needs
no driver, but it must run in a process without TRITON_INTERPRET.

A compilation takes half a second. So where variants of a kernel have the same tiles, it takes the one with most code.
"""

import gc
import json
import math
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from polyrank.kernels.interface import (
    ENTRY,
    FP8,
    MAX_STACK,
    NO_WINDOW,
    SILU,
    Convolution,
    DeltaRule,
    ExpertMatrices,
    ExpertsLayer,
    Gate,
    Heads,
    LoraRows,
    LoraTable,
    Norm,
    PagedRows,
    Quantised,
    RecurrentRows,
)
from polyrank.kernels.sampling import Penalties, SamplingInputs
from polyrank.kernels.triton import TritonKernels

TYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16", torch.int32: "i32", torch.int64: "i64"}
TYPES[torch.uint8] = "u8"
TYPES[torch.float64] = "fp64"
# Type, heads, hidden size, MLP size, rotating dimensions, and whether heads have norms.
LAYERS = {
    "Qwen3-8B": (torch.bfloat16, Heads(32, 8, 128), 4096, 12288, 128, True),
    "Phi-3-mini": (torch.float16, Heads(32, 32, 96), 3072, 8192, 96, False),
    "Gemma-3-4B": (torch.bfloat16, Heads(8, 4, 256), 2560, 10240, 256, True),
    "SmolLM2": (torch.float32, Heads(9, 3, 64), 576, 1536, 64, False),
}

# By architecture: type, inputs, the widths of the slices, and the longest run of rows, which decides the tiles' height.
QKV = 4096, 1024, 1024
SGMV = {
    80: [(torch.bfloat16, 4096, (12288, 12288), 1), (torch.bfloat16, 4096, QKV, 999)],
    90: [
        (torch.bfloat16, 4096, QKV, 1),
        (torch.bfloat16, 4096, QKV, 999),
        (torch.bfloat16, 12288, (4096,), 1),  # the most workers
        (torch.bfloat16, 12288, (4096,), 999),
        (torch.float16, 3072, (3072, 3072, 3072), 1),  # the widest blocks of columns
        (torch.float32, 576, (576, 192, 192), 1),
        (torch.float32, 576, (576, 192, 192), 999),
    ],
}
# Likewise for the embedding and the head: type, hidden size, and the longest run.
TABLES = {
    80: [(torch.bfloat16, 4096, 999)],
    90: [(torch.float16, 3072, 1), (torch.bfloat16, 4096, 999), (torch.float32, 576, 999)],
}

# Type, codes, outputs, inputs, group, and the numbers of rows.
QUANTISED = [
    (torch.float16, torch.uint8, 6144, 4096, 128, (1, 64, 512, 4096)),
    (torch.bfloat16, torch.int8, 28672, 4096, 4096, (64,)),
    (torch.bfloat16, FP8, 4096, 14336, 128, (512, 4096)),
    (torch.float32, torch.uint8, 576, 1536, 32, (64,)),
]

# Type, codes, group, experts, choices, hidden size, an expert's width, the numbers of rows, and whether with adapters.
EXPERTS = {
    "Qwen3.5-35B-A3B": (torch.bfloat16, None, 0, 256, 8, 2048, 512, (64, 999), True),
    "gpt-oss-20b": (torch.bfloat16, "MXFP4", 32, 32, 4, 2880, 2880, (999,), False),
}

# Constants that a kernel uses only in addresses and bounds. Its code depends on their alignment, and not on their size.
SIZES = {
    "shrink": ("INPUTS", "LOW_WIDTH", "PAGE_STRIDE"),
    "multiply_experts": ("INPUTS", "OUTPUTS", "STRIDE"),
    "shrink_experts": ("INPUTS",),
    "expand_experts": ("OUTPUTS",),
}
# Constants that only say what share of the work is a program's.
GRID_SIZES = {
    "shrink": ("SLICES", "WORKERS"),
    "multiply_experts": ("PAIRS_PER_ROW",),
    "shrink_experts": ("PARTS", "PAIRS_PER_ROW"),
    "expand_experts": ("PARTS",),
}
compiled_variants = set()


def variant(kernel, constants):
    """Returns the constants as far as they shape the kernel's code."""
    alignments = {name: math.gcd(constants[name], 16) for name in SIZES.get(kernel.__name__, ())}
    return constants | alignments | dict.fromkeys(GRID_SIZES.get(kernel.__name__, ()))


class Compiler(TritonKernels):
    processors = 132

    def __init__(self, dtype, architecture):
        super().__init__(torch.device("meta"), dtype)
        self.target = GPUTarget("cuda", architecture, 32)
        self.is_hopper = architecture == 90
        self.has_fp8 = architecture >= 89

    def launch(self, kernel, grid, *arguments, **constants):
        options = {name: constants.pop(name) for name in ("num_warps", "num_stages", "maxnreg") if name in constants}
        signature, aligned = dict.fromkeys(kernel.arg_names, "constexpr"), {}
        for index, (name, value) in enumerate(zip(kernel.arg_names, arguments, strict=False)):
            if value is None:
                constants[name] = None
            elif isinstance(value, float):
                signature[name] = "fp32"
            elif name == "state_stride":  # of whole KV pages
                signature[name] = "i32"
                aligned[index,] = [["tt.divisibility", 16]]
            elif isinstance(value, int):
                assert kernel.params[index].do_not_specialize, f"some values of {name} would compile it again"
                signature[name] = "i32"
            else:
                signature[name] = f"*{TYPES[value.dtype]}"
                aligned[index,] = [["tt.divisibility", 16]]  # as at a real launch; it changes the code
        key = repr((self.target, kernel.__name__, signature, options, variant(kernel, constants)))
        if key in compiled_variants:
            return
        compiled_variants.add(key)
        compiled = triton.compile(ASTSource(kernel, signature, constants, aligned), self.target, options)
        with tempfile.NamedTemporaryFile() as cubin:
            cubin.write(compiled.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
            usage = dict(re.findall(r"(REG|STACK):(\d+)", subprocess.check_output(command, text=True)))
        report = {
            "kernel": kernel.__name__,
            "architecture": self.target.arch,
            "type": TYPES[self.dtype],
            "registers": int(usage["REG"]),
            "spilled": int(usage["STACK"]),
            "shared": compiled.metadata.shared,
            "tensor_cores": "mma" in compiled.asm["ptx"],
            "copies_ahead": compiled.asm["ttgir"].count("async_copy_global_to_local"),
        }
        print(json.dumps(report))


def tensors_of(dtype):
    return lambda *shape, dtype=dtype: torch.empty(shape, dtype=dtype, device="meta")


ints = tensors_of(torch.int32)
floats = tensors_of(torch.float32)


def adapter_table(dtype, widest_row):
    values = tensors_of(dtype)(9999, 2**19 + widest_row)
    entries = tensors_of(torch.int64)(64, 224, len(ENTRY))
    return LoraTable(values, 2**19, ints(64, 2700), entries, floats(64, 224), 512)


def compile_layer(architecture, dtype, heads, hidden, inner, rotating, head_norms):
    tensor = tensors_of(dtype)
    kernels, rows = Compiler(dtype, architecture), 64
    widths = [heads.queries * heads.size, heads.keys * heads.size, heads.keys * heads.size]
    x, qkv, cache = tensor(rows, hidden), tensor(rows, sum(widths)), tensor(9, *kernels.kv_page_shape(heads))
    kernels.embed(floats(rows, hidden), kernels.pack(tensor(99, hidden)), ints(rows))
    kernels.gate(tensor(rows, inner), *tensor(rows, 2 * inner).chunk(2, dim=1), SILU)
    by_row = Norm(floats(rows, hidden), 1e-5)
    kernels.add_norm(x, floats(rows, hidden), x, by_row, by_row)
    is_gemma = heads.size > 128
    for tile_rows in 1, kernels.attention_tile_rows(heads):
        paged = PagedRows(ints(rows), ints(2, 5), ints(999), tile_rows)
        window_and_cap = (4096, 50.0) if is_gemma and tile_rows > 1 else (NO_WINDOW, 0.0)
        kernels.attention(tensor(rows, widths[0]), qkv, cache, paged, heads, *window_and_cap)
    if is_gemma:  # as the general model runs it
        kernels.rotate_and_store(qkv, cache, paged, heads, floats(rows, 0), ())
    norms = [Norm(floats(heads.size), 1e-6)] * 2 * head_norms
    kernels.rotate_and_store(qkv, cache, paged, heads, floats(rows, rotating), norms)


def adapter_rows(kernels, longest_run):
    table = adapter_table(kernels.dtype, 12288)
    return LoraRows(table, ints(64, 6), floats(64, MAX_STACK), kernels.lora_tile_rows(longest_run))


def compile_sgmv(architecture, dtype, inputs, widths, longest_run):
    tensor = tensors_of(dtype)
    kernels = Compiler(dtype, architecture)
    kernels.lora(tensor(64, sum(widths)), tensor(64, inputs), adapter_rows(kernels, longest_run), 0, widths)


def compile_tables(architecture, dtype, hidden, longest_run):
    tensor = tensors_of(dtype)
    kernels = Compiler(dtype, architecture)
    adapters = adapter_rows(kernels, longest_run)
    kernels.adapt_embedding(floats(64, hidden), ints(64), adapters, 8, 152192, 1.0)
    kernels.adapt_head(tensor(64, 152192), tensor(64, hidden), adapters, 9)
    if longest_run == 1:  # a norm's weights, which have no input
        kernels.lora(floats(64, hidden), None, adapters, 7, [hidden])


def packed(kernels, codes, outputs, inputs, group):
    """`codes` is a type, "MXFP4", or None for a matrix that is not quantised."""
    if codes is None:
        return kernels.pack(floats(outputs, inputs))
    tensor = tensors_of(torch.uint8 if codes == "MXFP4" else codes)
    groups = outputs, inputs // (group or inputs)
    scales = tensor(*groups) if codes == "MXFP4" else floats(*groups)
    zeros = tensor(*groups) if codes == torch.uint8 else None
    return kernels.pack_quantised(Quantised(tensor(outputs, inputs), scales, zeros, group or inputs))


def compile_quantised(architecture, dtype, codes, outputs, inputs, group, heights):
    tensor = tensors_of(dtype)
    kernels = Compiler(dtype, architecture)
    weight = packed(kernels, codes, outputs, inputs, group)
    for rows in heights:
        kernels.linear(tensor(rows, outputs), tensor(rows, inputs), weight, tensor(outputs))


def compile_experts(architecture, dtype, codes, group, count, choices, hidden, inner, heights, adapted):
    """MXFP4 comes with gpt-oss's biases and activation."""
    tensor = tensors_of(dtype)
    kernels = Compiler(dtype, architecture)
    is_gpt_oss = codes == "MXFP4"
    matrices = [
        ExpertMatrices(
            packed(kernels, codes, count * outputs, inputs, group),
            tensor(count, outputs) if is_gpt_oss else None,
            outputs,
        )
        for outputs, inputs in [(2 * inner, hidden), (hidden, inner)]
    ]
    layer = ExpertsLayer(count, *matrices, Gate(1.702, 0.0, 7.0, 1.0) if is_gpt_oss else SILU, first_target=5)
    for rows in heights:
        x = tensor(rows, hidden)
        chosen = ints(rows, choices)
        weights = floats(rows, choices + 1)
        kernels.route(chosen, weights, tensor(rows, count + 1), True)
        kernels.experts(x, x, chosen, weights, layer, None)
        if adapted:
            kernels.experts(x, x, chosen, weights, layer, adapter_rows(kernels, 1))


def compile_delta_net(architecture, dtype):
    """Qwen3.5-35B-A3B's."""
    tensor = tensors_of(dtype)
    kernels = Compiler(dtype, architecture)
    rule = DeltaRule(16, 128, 32, 128, floats(32), floats(32))
    states = floats(9, 1 << 20)
    rows = RecurrentRows(ints(9, 4), decoding=False)
    qkv = tensor(999, 8192)
    out = tensor(999, 4096)
    kernels.convolve(qkv, tensor(999, 12288), states, rows, Convolution(floats(4, 8192), None, gated=False))
    kernels.delta_rule(out, qkv, tensor(999, 64), states, rows, rule)
    kernels.normalise(out, out, Norm(floats(128), 1e-6))
    kernels.select_columns(out, qkv, ints(4096))


def compile_attention(architecture, dtype, heads, with_sinks):
    tensor = tensors_of(dtype)
    kernels = Compiler(dtype, architecture)
    qkv = tensor(64, (heads.queries + 2 * heads.keys) * heads.size)
    cache = tensor(9, *kernels.kv_page_shape(heads))
    sinks = floats(heads.queries) if with_sinks else None
    for tile_rows in 1, kernels.attention_tile_rows(heads):
        paged = PagedRows(ints(64), ints(2, 5), ints(999), tile_rows)
        kernels.attention(tensor(64, heads.queries * heads.size), qkv, cache, paged, heads, NO_WINDOW, 0.0, sinks)
    norms = [Norm(floats(heads.size), 1e-6)] * 2
    kernels.rotate_and_store(qkv, cache, paged, heads, floats(64, heads.size), norms, True, floats(64, 1))


def compile_fp8(architecture, dtype, heads):
    tensor = tensors_of(dtype)
    kernels = Compiler(dtype, architecture)
    qkv = tensor(64, (heads.queries + 2 * heads.keys) * heads.size)
    out = tensor(64, heads.queries * heads.size)
    cache = tensor(9, *kernels.kv_page_shape(heads), dtype=FP8)
    scales = floats(heads.keys, 2)
    for tile_rows in 1, kernels.attention_tile_rows(heads):
        paged = PagedRows(ints(64), ints(2, 5), ints(999), tile_rows)
        kernels.attention(out, qkv, cache, paged, heads, NO_WINDOW, kv_scales=scales)
    kernels.rotate_and_store(qkv, cache, paged, heads, floats(64, heads.size), (), kv_scales=scales)
    if kernels.has_fp8:
        weight = kernels.with_fp8_activations(packed(kernels, FP8, out.shape[1], 14336, 0))
        with mock.patch("torch._scaled_mm"):  # with `out`, it takes no meta tensors
            kernels.linear(out, tensor(64, 14336), weight, None)


def compile_sampler(architecture):
    kernels = Compiler(torch.bfloat16, architecture)
    logits = floats(64, 151936)
    rows = tensors_of(torch.int64)(64)
    kernels.penalise(logits, Penalties(rows, floats(64, 3), rows[:, None], rows, ints(*logits.shape)))
    settings = tensors_of(torch.float64)(64, 5)
    kernels.sample(ints(64), logits, SamplingInputs(settings, rows, 20, True, (rows, ints(64, 4748))))


def compile_experts_and_hybrids(architecture):
    for experts in EXPERTS.values():
        compile_experts(architecture, *experts)
    compile_delta_net(architecture, torch.bfloat16)
    compile_attention(architecture, torch.bfloat16, Heads(16, 2, 512), with_sinks=False)  # Gemma 4's global layers
    Compiler(torch.bfloat16, architecture).scale_logits(tensors_of(torch.bfloat16)(64, 262144), 1.0, 30.0)


if __name__ == "__main__":
    gc.freeze()
    architectures = [int(argument) for argument in sys.argv[1:]]
    for architecture in architectures:
        count = None if architecture == architectures[-1] else 1
        compile_fp8(architecture, torch.bfloat16, Heads(32, 8, 128))
        for layer in list(LAYERS.values())[:count]:
            compile_layer(architecture, *layer)
        for projection in SGMV[architecture]:
            compile_sgmv(architecture, *projection)
        for tables in TABLES[architecture]:
            compile_tables(architecture, *tables)
        for matrix in QUANTISED[:count]:
            compile_quantised(architecture, *matrix)
    compile_experts_and_hybrids(architectures[-1])
    compile_sampler(architectures[-1])
