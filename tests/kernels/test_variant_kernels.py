"""What families other than Llama need of the row-wise kernels and of attention, against the torch bodies."""

import pytest
import torch

from polyrank.kernels.interface import NO_WINDOW, PAGE_TOKENS, SIGMOID, Heads, Norm, PagedRows
from tests.kernels.test_expert_kernels import GPT_OSS, reference_of
from tests.kernels.test_kernels import assert_near, exact, ints, noise


def assert_same(back_end, call, *tensors):
    """`call` takes a back end and the tensors. Whatever it writes to any of them is compared."""
    copies = [tensor.to(torch.float32, copy=True) for tensor in tensors]
    call(reference_of(back_end), *copies)
    call(back_end, *tensors)
    for actual, expected in zip(tensors, copies, strict=True):
        assert_near(actual, exact(expected), actual.dtype)


@pytest.mark.parametrize(("weights", "width"), [((20,), 60), ((3, 300), 1500), ((1100,), 1100)])
def test_normalise(tuned, weights, width):
    norm = Norm(noise(tuned, *weights, dtype=torch.float32), 0.1)
    x, wide = noise(tuned, 3, width), noise(tuned, 3, width, dtype=torch.float32)
    assert_same(tuned, lambda own, out, x: own.normalise(out, x, norm), x, wide)
    assert_same(tuned, lambda own, out, x: own.normalise(out, x, norm, True), wide, x)
    assert_same(tuned, lambda own, x: own.normalise(x, x, norm), x)


def test_select_columns(tuned):
    columns = torch.randint(1200, (1030,), dtype=torch.int32, device=tuned.device)
    for x in noise(tuned, 3, 1200), noise(tuned, 3, 1200, dtype=torch.float32):
        out = noise(tuned, 3, 1030)
        tuned.select_columns(out, x, columns)
        assert torch.equal(out, x[:, columns].to(out.dtype))


@pytest.mark.parametrize("soft_cap", [0.0, 5.0])
def test_scaled_logits_keep_removed_tokens_removed(tuned, soft_cap):
    logits = noise(tuned, 2, 1030) * 8
    logits[0, :3] = torch.tensor([-torch.inf, 9000, -9000])
    expected = exact(logits) / 4
    if soft_cap:
        expected = soft_cap * torch.tanh(expected / soft_cap)
    tuned.scale_logits(logits, 0.25, soft_cap)
    assert logits[0, 0] == -torch.inf
    assert_near(logits[0, 1:], expected[0, 1:], logits.dtype)
    assert_near(logits[1], expected[1], logits.dtype)


def test_gates_in_place_and_scaled_sums(tuned):
    wide = noise(tuned, 3, 100, dtype=torch.float32)
    assert_same(tuned, lambda own, x, y: own.gate(x, x, y[:, 7:47], GPT_OSS), 2 * noise(tuned, 3, 40), 2 * wide)
    assert_same(tuned, lambda own, x, y: own.gate(x, y[:, 9:], x, SIGMOID), noise(tuned, 3, 40), noise(tuned, 3, 49))
    norm = Norm(noise(tuned, 100, dtype=torch.float32), 0.1)
    tensors = noise(tuned, 3, 100), wide, noise(tuned, 3, 100)
    assert_same(tuned, lambda own, *tensors: own.add_norm(*tensors, norm, norm, 0.6, 0.7), *tensors)


@pytest.mark.parametrize(
    ("heads", "rotating", "window", "with_sinks"),
    [
        (Heads(4, 2, 16), 16, 11, True),
        (Heads(2, 1, 256), 64, NO_WINDOW, False),
        (Heads(2, 1, 512), 512, NO_WINDOW, False),
    ],
    ids=["sinks", "256", "512"],
)
def test_attention_variants(tuned, heads, rotating, window, with_sinks):
    """A prompt and a decode step, with scaled queries and normalised values. `causal` overrides the horizon."""
    tuned.processors = 2 * heads.keys  # Triton then splits the keys, and a sink must count once
    tokens = 19
    raw = noise(tuned, tokens, (heads.queries + 2 * heads.keys) * heads.size)
    angles = 6 * torch.rand(tokens, rotating // 2, device=tuned.device)
    rotation = torch.cat([angles.cos(), angles.sin()], dim=1)
    norms = [Norm(noise(tuned, heads.size, dtype=torch.float32) / 8 + 0.7, 1e-2) for _ in range(2)]
    scales = 0.5 + torch.rand(tokens, 1, device=tuned.device)
    sinks = 2 * noise(tuned, heads.queries, dtype=torch.float32) + 2 if with_sinks else None

    results = []
    for own in tuned, reference_of(tuned):
        cache = torch.full((2, *own.kv_page_shape(heads)), torch.nan, dtype=own.dtype, device=own.device)
        qkv = raw.to(own.activation_dtype, copy=True)
        out = qkv.new_empty(tokens, heads.queries * heads.size)
        for start, stop, height in (0, tokens - 1, own.attention_tile_rows(heads)), (tokens - 1, tokens, 1):
            step = slice(start, stop)
            tiles = [(at - start, min(height, stop - at), at, 0, stop) for at in range(start, stop, height)]
            slots = [at ^ PAGE_TOKENS for at in range(start, stop)]
            rows = PagedRows(ints(own, slots), ints(own, tiles), ints(own, [1, 0]), height)
            own.rotate_and_store(qkv[step], cache, rows, heads, rotation[step], norms, True, scales[step])
            own.attention(out[step], qkv[step], cache, rows, heads, window, 0.0, sinks, True)
        results.append(out)
    assert_near(results[0], exact(results[1]), tuned.dtype)
