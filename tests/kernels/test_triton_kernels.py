"""What only the Triton back end does: split sums, FlashAttention, a forked shrink and its own quantised layout."""

import contextlib
import dataclasses
import itertools
import random
from collections import Counter

import pytest
import torch
from torch.nn import functional

from polyrank.kernels.interface import PAGE_TOKENS, Heads, PagedRows, Quantised, ceil_div
from polyrank.lora.layout import Layout
from polyrank.lora.targets import DECODER, Target
from polyrank.lora.weights import LoraWeights
from tests.kernels.test_kernels import (
    applied,
    assert_near,
    exact,
    ints,
    noise,
    pooled,
    random_update,
)

pytest.importorskip("triton")

from polyrank.kernels.triton import prefill

NO_WINDOW = 1 << 30
FP8 = torch.float8_e4m3fn


def random_quantised(kind, outputs, inputs, group):
    groups = outputs, ceil_div(inputs, group)
    codes = torch.randint(16 if kind == torch.uint8 else 256, (outputs, inputs), dtype=torch.uint8)
    if kind == FP8:
        codes[codes & 127 == 127] = 0  # NaN
    zeros = torch.randint(16, groups, dtype=torch.uint8) if kind == torch.uint8 else None
    return Quantised(codes.view(kind), (torch.rand(groups) + 0.1) / 64, zeros, group)


@pytest.mark.parametrize(
    ("dtype", "kind", "inputs", "group"),
    [
        (torch.bfloat16, torch.int8, 1100, 1100),
        (torch.float16, torch.int8, 300, 96),
        (torch.bfloat16, FP8, 1100, 256),
        (torch.float32, FP8, 275, 275),
        (torch.float16, torch.uint8, 1061, 128),
        (torch.bfloat16, torch.uint8, 1100, 1100),
        (torch.float32, torch.uint8, 289, 64),
    ],
    ids=str,
)
def test_quantised_products(triton, dtype, kind, inputs, group):
    """Whole, split, and widened in two passes."""
    kernels, matrix = triton(dtype, most_fused_rows=70, scratch_bytes=1), random_quantised(kind, 75, inputs, group)
    weight = kernels.pack_quantised(matrix)
    for rows, kernels.processors, biased in (3, 1, True), (17, 9, True), (1, 9, False), (71, 1, True), (72, 1, False):
        x, out, bias = noise(kernels, rows, inputs), noise(kernels, rows + 1, 75), noise(kernels, 75) * 9
        guard = out[-1].clone()
        kernels.linear(out[:rows], x, weight, bias if biased else None)
        assert_near(out[:rows], exact(x) @ exact(matrix.dequantised()).T + biased * exact(bias), dtype)
        assert torch.equal(out[-1], guard)
    assert [grid[2] for grid in kernels.grids["multiply_codes"]] == [1, 2, 2]
    assert len(kernels.grids["widen_codes"]) == 4


def test_the_largest_graph_reads_quantised_weights_directly(triton):
    kernels = triton(torch.float16)
    matrix = random_quantised(torch.uint8, 20, 64, 32)
    x, out = noise(kernels, 1023, 64), noise(kernels, 1023, 20)
    kernels.linear(out, x, kernels.pack_quantised(matrix), None)
    assert_near(out, exact(x) @ exact(matrix.dequantised()).T, out.dtype)
    assert kernels.grids == {"multiply_codes": [(8, 1, 1)]}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", [torch.int8, FP8], ids=str)
def test_every_code_is_decoded_exactly(triton, dtype, kind):
    kernels, codes = triton(dtype), torch.arange(256).to(torch.uint8).view(kind).view(16, 16)
    codes.view(torch.uint8)[codes.float().isnan()] = 0
    x, out = torch.eye(16, dtype=dtype, device=kernels.device), noise(kernels, 16, 16)
    kernels.linear(out, x, kernels.pack_quantised(Quantised(codes, torch.ones(16, 1), None, 16)), None)
    assert torch.equal(exact(out), exact(codes).T)


def test_four_bit_codes_take_half_a_byte(triton):
    weight = triton(torch.float16).pack_quantised(random_quantised(torch.uint8, 10, 256, 128))
    assert weight.nbytes == 10 * (256 // 2 + 2 * (4 + 1))


def adapted_case(kernels, inputs, widths, rank):
    """Three rows, of which the last two have an adapter. Returns its tiles, and what it makes of a base product."""
    layout = Layout([Target(str(at), DECODER, inputs, width) for at, width in enumerate(widths)], kernels.dtype)
    updates = [random_update(kernels, rank, inputs, width) for width in widths]
    changes = LoraWeights({str(at): each for at, each in enumerate(updates)})

    def expected(base, x):
        for update, columns in zip(updates, base[1:].split(widths, 1), strict=True):
            columns.copy_(applied(update, 2.0, columns, exact(x)[1:]))
        return base

    return pooled(kernels, layout, [changes], [(1, 2, ((0, 2.0),))], 1), expected


@pytest.mark.parametrize(("inputs", "widths", "rank"), [(4500, (40,), 5), (2100, (24, 9), 35), (48, (8000, 300), 3)])
def test_lora_on_long_inputs_and_wide_outputs(triton, inputs, widths, rank):
    kernels = triton(torch.float16)
    rows, expected = adapted_case(kernels, inputs, widths, rank)
    x, out = noise(kernels, 3, inputs), noise(kernels, 3, sum(widths))
    wanted = expected(exact(out), x)
    kernels.lora(out, x, dataclasses.replace(rows, tiles=rows.tiles[:1]), 0, widths)
    assert_near(out, wanted, out.dtype)


def test_the_grids_of_sgmv_do_not_grow_with_a_graph_s_padding(triton):
    kernels = triton(torch.float32, processors=1)
    rows, expected = adapted_case(kernels, 32, (300, 24), 5)
    padding = {name: functional.pad(getattr(rows, name), (0, 0, 0, 500)) for name in ("tiles", "scales")}
    x, out = noise(kernels, 3, 32), noise(kernels, 3, 324)
    wanted = expected(exact(out), x)
    kernels.lora(out, x, dataclasses.replace(rows, **padding), 0, (300, 24))
    assert_near(out, wanted, out.dtype)
    assert kernels.grids == {"shrink": [(8,)], "expand": [(8,)]}


def test_a_captured_adapted_product_over_split_quantised_weights(triton):
    kernels, matrix = triton(torch.float32, processors=9), random_quantised(torch.uint8, 48, 288, 32)
    rows, expected = adapted_case(kernels, 288, (40, 8), 5)
    x, out, weight = noise(kernels, 3, 288), noise(kernels, 3, 48), kernels.pack_quantised(matrix)
    replay = kernels.capture(lambda: kernels.adapted_linear(out, x, weight, None, rows, 0, (40, 8)))
    x.copy_(noise(kernels, 3, 288))
    replay()
    assert_near(out, expected(exact(x) @ exact(matrix.dequantised()).T, x), out.dtype)
    assert "add_splits" in kernels.grids


def test_shrink_is_forked_and_joined_only_in_a_capture(triton, monkeypatch):
    kernels, log = triton(torch.float32), []

    @dataclasses.dataclass
    class Stream:
        name: str

        def wait_stream(self, other):
            log.append(f"{self.name} waits for {other.name}")

    class Streams:
        current = Stream("main")

        def current_stream(self, device):
            return self.current

        @contextlib.contextmanager
        def stream(self, stream):
            previous, self.current = self.current, stream
            yield
            self.current = previous

    rows, streams = adapted_case(kernels, 32, (16,), 1)[0], Streams()
    x, out, weight = noise(kernels, 3, 32), noise(kernels, 3, 16), kernels.pack(noise(kernels, 16, 32))
    for name, value in {
        "_streams": streams,
        "_side": Stream("side"),
        "record": lambda calls: calls(),
        "linear": lambda *_: log.append(f"base on {streams.current.name}"),
        "launch": lambda kernel, *_, **__: log.append(f"{kernel.__name__} on {streams.current.name}"),
    }.items():
        monkeypatch.setattr(kernels, name, value)
    for way in kernels.capture, kernels.run:
        way(lambda: kernels.adapted_linear(out, x, weight, None, rows, 0, (16,)))
    assert log == [
        *("side waits for main", "shrink on side", "base on main", "main waits for side", "expand on main"),
        *("base on main", "shrink on main", "expand on main"),
    ]


def attention_case(kernels, heads, chunks, tile_rows, window, horizon=0, kv_scales=None):
    """Chunks of (position, rows) on shuffled pages of a cache full of NaN, and their attention in float64."""
    cache = torch.full((64, *kernels.kv_page_shape(heads)), torch.nan, dtype=kernels.dtype, device=kernels.device)
    pages, spans, expected = random.Random(0).sample(range(64), 64), [], []
    qkv = noise(kernels, sum(count for _, count in chunks), (heads.queries + 2 * heads.keys) * heads.size)
    row = first_page = 0
    for position, count in chunks:
        kv, keys = noise(kernels, position + count, heads.keys, 2, heads.size), torch.arange(position + count)
        stored = kv
        if kv_scales is not None:
            stored = (kv / kv_scales[..., None]).to(FP8).to(kv.dtype)
            kv = stored * kv_scales[..., None]
        cache[torch.tensor(pages)[first_page + keys // PAGE_TOKENS], :, :, keys % PAGE_TOKENS] = stored
        k, v = exact(kv).repeat_interleave(heads.group, dim=1).unbind(2)
        q = exact(qkv)[row : row + count].unflatten(1, (-1, heads.size))[:, : heads.queries]
        distance = keys[position:, None] - keys
        hidden = ((distance < 0) & (keys >= horizon)) | (distance >= window)
        scores = torch.einsum("qhd,khd->hqk", q, k).masked_fill(hidden, -torch.inf) / heads.size**0.5
        expected.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1))
        spans.append((row, count, position, first_page))
        row, first_page = row + count, first_page + ceil_div(position + count, PAGE_TOKENS)
    tiles = [
        (row + at, min(tile_rows, count - at), position + at, first_page, horizon)
        for row, count, position, first_page in spans
        for at in range(0, count, tile_rows)
    ]
    rows = PagedRows(None, ints(kernels, [*tiles, (0,) * 5]), ints(kernels, pages), tile_rows, spans)
    return qkv, cache if kv_scales is None else cache.to(FP8), rows, torch.cat(expected)


@pytest.mark.parametrize(
    ("dtype", "heads", "window"),
    [(torch.bfloat16, Heads(4, 2, 32), NO_WINDOW), (torch.float32, Heads(3, 1, 24), 37)],
    ids=str,
)
def test_captured_split_attention_follows_the_real_lengths(triton, dtype, heads, window):
    kernels = triton(dtype, processors=3 * heads.keys)
    first, second = (
        attention_case(kernels, heads, [(position, 1) for position in positions], 1, window)
        for positions in ((5, 5, 5), (0, 270, 64))
    )
    qkv, cache, rows, _ = first
    out = noise(kernels, 4, heads.queries * heads.size)
    padding = out[3].clone()
    replay = kernels.capture(lambda: kernels.attention(out, qkv, cache, rows, heads, window))
    for old, new in (qkv, second[0]), (cache, second[1]), (rows.tiles, second[2].tiles):
        old.copy_(new)
    replay()
    assert_near(out[:3], second[3], dtype)
    assert torch.equal(out[3], padding)
    assert splits_by_row(kernels) == ({0: 1, 1: 2, 2: 1} if window == NO_WINDOW else {0: 1, 1: 1, 2: 2})


def splits_by_row(kernels):
    """Returns how many programs attend for each tile of the first work list, by the tile's first row."""
    items = kernels.outputs["plan_splits"][0].tolist()
    return Counter(first_row for first_row, *_, splits, _ in items if splits)


@pytest.mark.parametrize("window", [NO_WINDOW, 1024])
def test_no_program_of_attention_has_twice_its_share_of_a_large_batch(triton, window):
    """An H100 with Llama's heads: 300 decodes, of which two are long, then a prompt's tiles, then padding."""
    kernels = triton(torch.float16)
    positions = [32767 if row in (7, 290) else 100 + row for row in range(300)]
    tiles = [(row, 1, position, 0, 0) for row, position in enumerate(positions)]
    tiles += [(300, 16, 0, 0, 0), (316, 5, 16, 0, 0), *[(0,) * 5] * 9]
    rows = PagedRows(None, ints(kernels, tiles), None, tile_rows=16)
    work = kernels._work_list(rows, range(len(tiles)), 49, window, False, 32)
    splits = splits_by_row(kernels)
    blocks = {row: ceil_div(at + count, 32) - max(0, at + 1 - window) // 32 for row, count, at, *_ in tiles if count}
    assert splits.keys() == blocks.keys()
    assert max(blocks[row] / splits[row] for row in blocks) < 2 * ceil_div(sum(blocks.values()), 49)
    assert {row for row in splits if splits[row] > 1} == ({7, 290} if window == NO_WINDOW else set())
    listed = sorted((row, split, count) for row, *_, split, count, _ in work.tolist() if count)
    assert listed == [(row, split, splits[row]) for row in sorted(splits) for split in range(splits[row])]


def test_a_step_of_decodes_and_a_prompt_with_more_splits_than_are_joined_at_once(triton, monkeypatch):
    monkeypatch.setattr("polyrank.kernels.triton.launch.attention._JOINED_VALUES", 2 * 16)
    kernels = triton(torch.float32, processors=3)
    heads = Heads(2, 1, 16)
    qkv, cache, rows, expected = attention_case(kernels, heads, [(3, 1), (170, 1), (60, 5)], 16, NO_WINDOW)
    first_layer, second_layer = noise(kernels, 2, 7, 32)
    kernels.run(
        lambda: [kernels.attention(out, qkv, cache, rows, heads, NO_WINDOW) for out in (first_layer, second_layer)]
    )
    assert_near(first_layer, expected, torch.float32)
    assert torch.equal(first_layer, second_layer)
    assert splits_by_row(kernels) == {0: 1, 1: 5, 2: 2}
    assert len(kernels.grids["plan_splits"]) == 1


@pytest.mark.parametrize(("window", "horizon"), [(NO_WINDOW, 0), (35, 0), (NO_WINDOW, 84)])
def test_split_attention_of_tall_tiles(triton, window, horizon):
    """Some rows of a tile see nothing in a split that others need."""
    kernels, heads = triton(torch.float32, processors=2), Heads(2, 1, 16)
    qkv, cache, rows, expected = attention_case(kernels, heads, [(62, 22)], 16, window, horizon)
    out = noise(kernels, 22, 32)
    kernels.attention(out, qkv, cache, rows, heads, window)
    assert_near(out, expected, out.dtype)
    assert min(splits_by_row(kernels).values()) > 1


@pytest.mark.parametrize(
    ("window", "scratch_bytes", "flash_calls", "paged_tiles"),
    [(NO_WINDOW, 1 << 20, 2, [1, 3, 1]), (50, 1 << 20, 1, [1, 7]), (NO_WINDOW, 10240, 5, [1, 3, 1]), (99, 1, 0, [10])],
    ids=["whole", "one passes the window", "by heads", "too long"],
)
def test_long_chunks_go_through_flash_attention(triton, monkeypatch, window, scratch_bytes, flash_calls, paged_tiles):
    kernels, heads = triton(torch.float16, least_flash_rows=20, scratch_bytes=scratch_bytes), Heads(6, 3, 16)
    calls, causal = itertools.count(), prefill.causal
    monkeypatch.setattr(prefill, "causal", lambda *arguments: (next(calls), causal(*arguments))[1])
    qkv, cache, rows, expected = attention_case(
        kernels, heads, [(9, 1), (0, 21), (3, 19), (7, 1), (37, 35)], 16, window
    )
    out = noise(kernels, len(qkv), 96)
    kernels.processors = 1
    kernels.attention(out, qkv, cache, rows, heads, window)
    assert_near(out, expected, out.dtype)
    assert next(calls) == flash_calls
    assert [len(work) - 1 for work in kernels.outputs["plan_splits"]] == paged_tiles


def test_torch_accepts_the_call_of_flash_attention():
    q, k = (torch.empty(1, *shape, 64, dtype=torch.bfloat16, device="meta") for shape in ((8, 20), (2, 50)))
    assert prefill.causal(q, k, k).shape == q.shape
