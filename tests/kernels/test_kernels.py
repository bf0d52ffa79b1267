"""Every back end against the formulas, in float64. Triton runs on a GPU if there is one, else in its interpreter."""

import importlib.util
import itertools
import random

import numpy as np
import pytest
import torch
from torch.nn import functional

from polyrank.errors import ConfigError
from polyrank.kernels import select_kernels
from polyrank.kernels.cpu import CpuKernels, usable_instruction_sets
from polyrank.kernels.cpu.library import instruction_set_for
from polyrank.kernels.interface import ENTRY, GELU_TANH, PAGE_TOKENS, SILU, Heads, LoraRows, Norm, PagedRows
from polyrank.lora.layout import Layout
from polyrank.lora.memory.pool import AdapterPool, tile_tables
from polyrank.lora.memory.slots import Load
from polyrank.lora.targets import DECODER, HEAD, Target
from polyrank.lora.weights import LoraWeights, ModuleWeights
from tests.support.interpreter import teach_the_interpreter_bfloat16

CPU = torch.device("cpu")
BACK_ENDS = ["reference", *usable_instruction_sets(), *["triton"] * bool(importlib.util.find_spec("triton"))]


def with_types(back_ends):
    """Each back end with each type that it has kernels of its own for."""
    pairs = itertools.product(back_ends, ["float32", "bfloat16", "float16"])
    return [(name, dtype) for name, dtype in pairs if instruction_set_for(getattr(torch, dtype), name) == name]


@pytest.fixture(params=with_types(BACK_ENDS), ids="-".join)
def kernels(request, monkeypatch):
    return back_end(*request.param, monkeypatch)


def back_end(name, type_name, monkeypatch):
    dtype = getattr(torch, type_name)
    torch.manual_seed(0)
    if name == "triton" and torch.cuda.is_available():
        return select_kernels(name, torch.device("cuda"), dtype)
    if name == "triton" and dtype == torch.bfloat16:
        teach_the_interpreter_bfloat16(monkeypatch.setattr)
    return select_kernels(name, CPU, dtype) if name in ("reference", "triton") else CpuKernels(dtype, name)


def noise(kernels, *shape, dtype=None):
    """Values that the weights' type holds exactly."""
    return torch.randn(shape).to(kernels.dtype).to(kernels.device, dtype or kernels.activation_dtype)


def ints(kernels, values):
    return torch.tensor(values, dtype=torch.int32, device=kernels.device)


def exact(tensor):
    return tensor.to(CPU, torch.float64, copy=True)


def assert_near(actual, expected, rounded_to, epsilons=1):
    """Within float32's error over a long sum, plus two roundings to the narrowest type on the way."""
    tolerance = (4e-6 + epsilons * torch.finfo(rounded_to).eps) * expected.abs().max()
    assert (exact(actual) - expected).abs().max() <= tolerance


def rms_norm(x, norm):
    return x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * exact(norm.weight)


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 64, 64), (5, 37, 51), (29, 200, 96), (530, 70, 1100)])
def test_linear(kernels, rows, outputs, inputs):
    x, weight, bias = noise(kernels, rows, inputs), noise(kernels, outputs, inputs), noise(kernels, outputs)
    out = noise(kernels, rows + 1, outputs)
    guard = out[-1].clone()
    for offset in None, bias:
        kernels.linear(out[:rows], x, kernels.pack(weight.cpu()), offset)
        assert_near(out[:rows], exact(x) @ exact(weight).T + (0 if offset is None else exact(bias)), out.dtype)
    assert torch.equal(out[-1], guard)


def test_embed_and_gather(kernels):
    table, ids = noise(kernels, 70, 51), [69, 0, 33, 33, 32]
    out = noise(kernels, 5, 51, dtype=torch.float32)
    for scale in 1.0, 50.5:
        kernels.embed(out, kernels.pack(table.cpu()), ints(kernels, ids), scale)
        assert torch.equal(out, table[ids].float() * scale)
    out = noise(kernels, 5, 51)
    kernels.gather(out, table, ints(kernels, ids))
    assert torch.equal(out, table[ids])


@pytest.mark.parametrize("weights", [(64,), (7, 75)], ids=["shared", "by row"])
def test_norm_and_activation(kernels, weights):
    width = weights[-1]
    residual, delta = noise(kernels, 7, width, dtype=torch.float32), noise(kernels, 7, width)
    norm, out = Norm(noise(kernels, *weights, dtype=torch.float32), 1e-2), noise(kernels, 7, width)
    inner = Norm(noise(kernels, *weights, dtype=torch.float32), 0.1)
    for added, delta_norm, change in [
        (None, None, 0),
        (delta, None, exact(delta)),
        (delta, inner, rms_norm(exact(delta), inner)),
    ]:
        total = exact(residual) + change
        kernels.add_norm(out, residual, added, norm, delta_norm)
        assert_near(residual, total, torch.float32)
        assert_near(out, rms_norm(total, norm), out.dtype)

    gate_up = noise(kernels, 7, 2 * width) * 4
    gate_up[0, :2] = torch.tensor([-200.0, -80])
    x, up = exact(gate_up).chunk(2, dim=1)
    for gate, activated in (SILU, functional.silu(x)), (GELU_TANH, functional.gelu(x, approximate="tanh")):
        kernels.gate(out, *gate_up.chunk(2, dim=1), gate)
        assert_near(out, activated * up, out.dtype)


def pooled(kernels, layout, adapters, runs, longest_run):
    """The adapters on shuffled pages of a pool full of NaN, and tiles for the runs with two of padding."""
    pool = AdapterPool(kernels, layout, slots=len(adapters), pages=200, max_rank=512)
    pool.table.values.fill_(torch.nan)
    pages, tile_rows = random.Random(0).sample(range(200), 200), kernels.lora_tile_rows(longest_run)
    for slot, packed in enumerate(map(layout.pack, adapters)):
        load = Load(packed, slot, tuple(pages.pop() for _ in packed.pages))
        pool.load_in_background(load).result() if slot % 2 else pool.load(load)
    tables = (torch.from_numpy(np.pad(each, ((0, 2), (0, 0)))) for each in tile_tables(runs, tile_rows))
    return LoraRows(pool.table, *(each.to(kernels.device) for each in tables), tile_rows)


def random_update(kernels, rank, inputs, outputs, vectors=(), **fields):
    fields |= {name: noise(kernels, outputs).cpu() / 8 for name in vectors}
    if rank:
        fields |= {"a": noise(kernels, rank, inputs).cpu(), "b": noise(kernels, outputs, rank).cpu()}
    return ModuleWeights(scale=max(1, rank) ** -0.5 / 8, **fields)


def applied(update, factor, out, x):
    a, b, bias, gain, shift = (exact(update.tensors.get(name, torch.zeros(()))) for name in ENTRY[1:6])
    return (1 + gain) * (out + factor * update.scale * ((x @ a.T @ b.T if a.ndim else 0) + bias)) + shift


@pytest.mark.parametrize(
    ("inputs", "widths", "longest_run"), [(300, (136, 24, 40), 1), (70, (150, 150), 99), (64, (33,), 99)]
)
def test_lora_mixes_ranks_vectors_and_stacks(kernels, inputs, widths, longest_run):
    layout = Layout([Target(str(at), DECODER, inputs, width) for at, width in enumerate((16, *widths))], kernels.dtype)
    ranks = [(1, 5, 16), (17, 0, 8), (0, 3, 0), (130, 48, 64), (512, 2, 0)]  # by adapter and slice
    vectors = [("bias", "gain", "shift"), (), ("shift",), ("bias",), ()]
    adapters = [
        [random_update(kernels, rank, inputs, width, own) for rank, width in zip(each, widths, strict=False)]
        for each, own in zip(ranks, vectors, strict=True)
    ]
    other = {"0": random_update(kernels, 2, inputs, 16)}
    changes = [LoraWeights(other | {str(at): each for at, each in enumerate(updates, 1)}) for updates in adapters]
    stack = (3, 0.5), (0, -1.0), (2, 1.0), (1, 2.0)
    runs = [(0, 1, ((0, 1.0),)), (1, 70, ((1, 1.0),)), (74, 2, ((2, 1.0),)), (76, 7, stack), (83, 3, ((4, 1.0),))]
    x, out = noise(kernels, 88, inputs), noise(kernels, 88, sum(widths))
    expected = exact(out)
    for first, count, stack in runs:
        for slot, factor in stack:
            for update, columns in zip(adapters[slot], expected[first : first + count].split(widths, 1), strict=True):
                columns.copy_(applied(update, factor, columns, exact(x)[first : first + count]))
    kernels.lora(out, x, pooled(kernels, layout, changes, runs, longest_run), 1, widths)
    assert_near(out, expected, out.dtype)
    unadapted = [71, 72, 73, 86, 87]
    assert torch.equal(exact(out)[unadapted], expected[unadapted])


def test_embedding_head_and_norm_of_adapters(kernels):
    """Rows as wide as the vocabulary lie across pages. One adapter adds tokens, and one removes some."""
    hidden, tokens, room = 72, 1100, 1109
    targets = [
        Target("linear", DECODER, hidden, hidden),
        Target("embedding", DECODER, tokens, hidden, kind="embedding"),
        Target("head", HEAD, hidden, tokens, kind="head"),
        Target("norm", DECODER, 0, hidden, kind="norm"),
    ]

    def adapter(vocabulary, rank, own, *vectors):
        def rows():
            return {"tokens": torch.tensor(own), "rows": noise(kernels, len(own), hidden).cpu()} if own else {}

        embedding = random_update(kernels, rank, vocabulary, hidden, vectors[:1], **rows())
        head = random_update(kernels, rank, hidden, vocabulary, vectors, **rows())
        norm = random_update(kernels, 0, 0, hidden, ["shift"])
        return LoraWeights({"embedding": embedding, "head": head, "norm": norm}, vocabulary=vocabulary)

    adapters = [
        adapter(1103, 19, [5, *range(990, 1103)], "gain", "bias"),
        adapter(1030, 0, [7]),
        adapter(tokens, 3, []),
    ]
    runs = [(0, 17, ((0, 1.0),)), (18, 1, ((1, 1.0),)), (19, 2, ((2, 0.5), (2, 2.0)))]
    rows = pooled(kernels, Layout(targets, kernels.dtype, added_tokens=room - tokens), adapters, runs, 1)
    ids, x = [*range(1087, 1103), 4, 5, 7, 1099, 0], noise(kernels, 21, hidden)
    embedded, weights = (noise(kernels, 21, hidden, dtype=torch.float32) for _ in range(2))
    logits = noise(kernels, 21, room)
    expected = {"embedding": exact(embedded), "head": exact(logits), "norm": exact(weights)}
    for row, slot, factor in ((at + n, *level) for at, count, stack in runs for n in range(count) for level in stack):
        (embedding, head, norm), size = adapters[slot].updates.values(), adapters[slot].vocabulary
        if embedding.rows is not None:
            expected["head"][row, head.tokens] = exact(head.rows) @ exact(x)[row]
            if ids[row] in embedding.tokens:
                expected["embedding"][row] = 3 * exact(embedding.rows)[embedding.tokens == ids[row]]
        one_hot = 3 * (torch.arange(size) == ids[row]).double()
        expected["embedding"][row] = applied(embedding, factor, expected["embedding"][row], one_hot)
        expected["head"][row, :size] = applied(head, factor, expected["head"][row, :size], exact(x)[row])
        expected["head"][row, size:tokens] = -torch.inf
        expected["norm"][row] += exact(norm.shift)
    kernels.adapt_embedding(embedded, ints(kernels, ids), rows, 1, room, 3.0)
    kernels.adapt_head(logits, x, rows, 2)
    kernels.lora(logits, x, rows, 2, [room])
    kernels.lora(weights, None, rows, 3, [hidden])
    assert_near(embedded, expected["embedding"], torch.float32)
    assert_near(weights, expected["norm"], torch.float32)
    assert torch.equal(logits.cpu() == -torch.inf, expected["head"].isinf())
    assert_near(logits.nan_to_num(torch.nan, neginf=0), expected["head"].nan_to_num(neginf=0), logits.dtype)


@pytest.mark.parametrize(
    ("heads", "rotating", "normed", "window", "soft_cap"),
    [
        (Heads(6, 2, 64), 64, False, 1 << 30, 0.0),
        (Heads(2, 2, 24), 12, True, 21, 0.0),
        (Heads(7, 1, 80), 80, True, 70, 0.0),
        (Heads(2, 1, 32), 0, False, 40, 1.5),
        (Heads(5, 1, 90), 0, False, 1 << 30, 0.0),
    ],
)
def test_rotation_and_paged_attention(kernels, heads, rotating, normed, window, soft_cap):
    """Three sequences on shuffled pages of a cache full of NaN: a chunk, another, and then a decode step.

    The tokens of the last sequence's second chunk attend to each other both ways. Pages behind the window are gone.
    """
    ends = [(0, 0, 0), (1, 37, 80), (16, 38, 149), (17, 39, 150)]
    cache = torch.full((31, *kernels.kv_page_shape(heads)), torch.nan, dtype=kernels.dtype, device=kernels.device)
    pages = random.Random(0).sample(range(1, 31), 30)  # ten for each
    norms = [Norm(noise(kernels, heads.size, dtype=torch.float32) / 4 + 1, 1e-2) for _ in range(2 * normed)]
    raw = noise(kernels, 3, 150, heads.queries + 2 * heads.keys, heads.size)
    angles = torch.rand(150, rotating // 2, dtype=torch.float64) * 6
    rotation = torch.cat([angles.cos(), angles.sin()], dim=1).to(kernels.device, torch.float32)

    def rotate(x, norm):
        x = rms_norm(x, norm) if norm else x
        if not rotating:
            return x
        turned = torch.complex(*x[..., :rotating].chunk(2, dim=-1)) * torch.exp(1j * angles)[:, None]
        return torch.cat([turned.real, turned.imag, x[..., rotating:]], dim=-1)

    q, k, v = exact(raw).split([heads.queries, heads.keys, heads.keys], dim=2)
    q, k = rotate(q, normed and norms[0]), rotate(k, normed and norms[1])
    k, v = (each.repeat_interleave(heads.group, dim=2) for each in (k, v))
    distance = torch.arange(150)[:, None] - torch.arange(150)
    scores = torch.einsum("sqhd,skhd->shqk", q, k) / heads.size**0.5
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    later = (distance < 0).repeat(3, 1, 1, 1)
    later[2, :, 80:149, 80:149] = False
    weights = scores.masked_fill(later | (distance >= window), -torch.inf).softmax(-1)
    expected = torch.einsum("shqk,skhd->sqhd", weights, v).flatten(2)

    for starts, stops in itertools.pairwise(ends):
        tile_rows = 1 if stops == ends[-1] else kernels.attention_tile_rows(heads)
        rows = [(index, at) for index in range(3) for at in range(starts[index], stops[index])]
        tiles = [
            (rows.index((index, at)), min(tile_rows, stops[index] - at), at, 10 * index, 149 * (80 <= at < 149))
            for index in range(3)
            for at in range(starts[index], stops[index], tile_rows)
        ]
        slots = [pages[10 * index + at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for index, at in rows]
        paged = PagedRows(ints(kernels, slots), ints(kernels, [*tiles, (0,) * 5]), ints(kernels, pages), tile_rows)
        sequences, positions = map(list, zip(*rows, strict=True))
        qkv, out = raw[sequences, positions].flatten(1), noise(kernels, len(rows), heads.queries * heads.size)
        for index, start in enumerate(starts):
            cache[pages[10 * index :][: max(0, start + 1 - window) // PAGE_TOKENS]] = torch.nan
        kernels.rotate_and_store(qkv, cache, paged, heads, rotation[positions], norms)
        kernels.attention(out, qkv, cache, paged, heads, window, soft_cap)
        assert_near(out, expected[sequences, positions], kernels.dtype)


def test_the_cpu_kernels_were_built():
    assert "portable" in usable_instruction_sets()
    assert select_kernels("auto", CPU, torch.bfloat16).name == f"cpu ({usable_instruction_sets()[0]})"


def test_the_instruction_set_can_be_chosen(monkeypatch):
    monkeypatch.setenv("POLYRANK_CPU_ISA", "portable")
    assert select_kernels("auto", CPU, torch.float32).name == "cpu (portable)"
    monkeypatch.setenv("POLYRANK_CPU_ISA", "avx1024")
    with pytest.raises(ConfigError, match="avx1024"):
        select_kernels("auto", CPU, torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("instruction_set", usable_instruction_sets())
def test_cpu_conversions_match_torch(instruction_set, dtype):
    kernels = CpuKernels(dtype, instruction_set)
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(-1, 64)
    dequantised = torch.empty(every.shape)
    kernels.embed(dequantised, kernels.pack(every), torch.arange(len(every), dtype=torch.int32))
    torch.testing.assert_close(dequantised, every.float(), rtol=0, atol=0, equal_nan=True)

    heads = Heads(1, 1, 64)
    midpoints = (dequantised.flatten() / 2 + dequantised.flatten().roll(1) / 2).view(-1, 64)
    values = torch.cat([midpoints, midpoints * 1.0001, dequantised])
    qkv = torch.cat([torch.zeros(len(values), 128), values], dim=1)
    cache = torch.empty(len(values) // PAGE_TOKENS, *kernels.kv_page_shape(heads), dtype=dtype)
    rows = PagedRows(torch.arange(len(values), dtype=torch.int32), None, None, 1)
    kernels.rotate_and_store(qkv, cache, rows, heads, torch.zeros(len(values), 2), [])
    stored = cache[:, 0, 1].reshape(-1, 64, 1 + (dtype == torch.bfloat16)).mT.reshape(-1, 64)  # bfloat16 in pairs
    torch.testing.assert_close(stored, values.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_cpu_kernels_refuse_buffers_that_they_would_overrun():
    kernels = CpuKernels(torch.float32, "portable")
    weight = kernels.pack(torch.ones(8, 4))
    for out, x in [(torch.empty(2, 7), torch.ones(2, 4)), (torch.empty(2, 8), torch.ones(4, 2).T)]:
        with pytest.raises(ValueError, match="contiguous"):
            kernels.linear(out, x, weight, None)
