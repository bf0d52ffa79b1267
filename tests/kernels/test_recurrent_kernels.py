"""The convolution and the delta rule on the C++ and Triton back ends, against their torch bodies."""

import pytest
import torch

from polyrank.kernels.interface import Convolution, DeltaRule, RecurrentRows
from tests.kernels.test_expert_kernels import reference_of
from tests.kernels.test_kernels import assert_near, exact, ints, noise

PADDING = (0, 0, 0, 0)  # it names batch slot 0 at position 0, and must not clear that state
# First row, rows, batch slot, position. Rows 3 and 85 are in no span, and batch slots 0 and 7 have none.
MIXED = [(0, 1, 3, 9), (1, 2, 1, 0), (4, 70, 2, 5), PADDING, (74, 2, 5, 1), (76, 5, 4, 0), (81, 4, 6, 40)]
DECODING = [(0, 1, 3, 9), (1, 1, 1, 0), (2, 6, 2, 1), PADDING]  # a long span, since `decoding` is only a hint
STEPS = pytest.mark.parametrize("spans", [MIXED, DECODING], ids=["mixed", "decoding"])


def assert_same(back_end, kernel, spans, width, inputs, parameters, epsilons=1):
    """Compares a step's outputs, and then a decode step's. A back end may lay a state out as it likes.

    A state at position 0 holds NaN. The rows and the states of no span must stay as they are.
    """
    real = [span for span in spans if span[1]]
    next_spans = [(row, 1, slot, position + count) for row, (_, count, slot, position) in enumerate(real)]
    states = noise(back_end, 8, 1, dtype=torch.float32).repeat(1, parameters.state_size + 32) / 4
    states[[slot for _, _, slot, position in real if not position], 16:-16] = torch.nan
    expected_states = states.clone()
    for step, decoding in (spans, spans is DECODING), (next_spans, True):
        rows = RecurrentRows(ints(back_end, step), decoding)
        out = noise(back_end, len(inputs[0]), width)
        expected = out.to(torch.float32, copy=True)
        getattr(reference_of(back_end), kernel)(expected, *inputs, expected_states[:, 16:-16], rows, parameters)
        getattr(back_end, kernel)(out, *inputs, states[:, 16:-16], rows, parameters)
        for first, count, _, _ in step:
            if count:
                assert_near(out[first : first + count], exact(expected[first : first + count]), out.dtype, epsilons)
                out[first : first + count] = expected[first : first + count] = 0
        assert torch.equal(out.float(), expected)
    assert_near(states.sort().values, exact(expected_states.sort().values), out.dtype, epsilons)
    for _, _, slot, _ in real:
        states[slot, 16:-16] = expected_states[slot, 16:-16] = 0
    assert torch.equal(states, expected_states)


@STEPS
@pytest.mark.parametrize(("taps", "channels", "gated"), [(4, 261, False), (3, 24, True)])
def test_convolution(tuned, spans, taps, channels, gated):
    bias = noise(tuned, channels, dtype=torch.float32) if gated else None
    convolution = Convolution(noise(tuned, taps, channels, dtype=torch.float32), bias, gated)
    x = noise(tuned, 86, 3 * channels if gated else channels + 7)
    assert_same(tuned, "convolve", spans, channels, [x], convolution)


def delta_rule_case(back_end, rates, key_heads, key_size, value_size):
    back_end.chunks_long_spans = True  # Triton's in float32 too, which shows the smallest mistakes
    heads = len(rates)
    decay = torch.tensor(rates, device=back_end.device), noise(back_end, heads, dtype=torch.float32)
    rule = DeltaRule(key_heads, key_size, heads, value_size, *decay)
    return rule, noise(back_end, 86, 2 * key_heads * key_size + heads * value_size), noise(back_end, 86, 2 * heads)


@STEPS
def test_delta_rule(tuned, spans):
    """The heads' states last from hundreds of tokens to less than one. One key is zero, and one decay is complete."""
    rule, qkv, gates = delta_rule_case(tuned, [-0.003, -0.1, -16.0, -0.02], key_heads=2, key_size=12, value_size=20)
    qkv[7, 24:48] = 0
    gates[30, 7] = 30_000
    assert_same(tuned, "delta_rule", spans, 80, [qkv, gates], rule)


def test_delta_rule_on_a_repeated_key_and_wide_values(tuned):
    """With full strength and no decay, each token of a chunk undoes the one before it.

    That is the worst case for chunks: the roundings of 64 updates add up, like a random walk of half-epsilon steps.
    """
    rule, qkv, gates = delta_rule_case(tuned, [-1e-4], key_heads=1, key_size=32, value_size=40)
    qkv[:, :64] = qkv[0, 32:64].repeat(2)
    gates[:, 0] = 8
    assert_same(tuned, "delta_rule", [(0, 70, 1, 0), (70, 1, 2, 3)], 40, [qkv, gates], rule, epsilons=64**0.5 / 2)


def test_more_spans_than_are_searched_at_once(tuned):
    spans = [(0, 6, 1, 2), *[PADDING] * 64, (6, 19, 2, 7)]
    rule, qkv, gates = delta_rule_case(tuned, [-0.1], key_heads=1, key_size=16, value_size=16)
    assert_same(tuned, "delta_rule", spans, 16, [qkv[:26], gates[:26]], rule)
    convolution = Convolution(noise(tuned, 4, 48, dtype=torch.float32), None, gated=False)
    assert_same(tuned, "convolve", spans, 48, [qkv[:26]], convolution)
