"""The sampler against transformers' logits processors."""

import random

import numpy as np
import pytest
import torch
import transformers

from polyrank import SamplingParams
from polyrank.core.scheduler.output import Sample
from polyrank.core.worker import sampler
from polyrank.core.worker.staging import StagingBuffer
from polyrank.kernels.cpu import CpuKernels, usable_instruction_sets
from polyrank.kernels.reference import ReferenceKernels
from polyrank.kernels.sampling import Penalties, SamplingInputs
from polyrank.structure.token_filter import TokenFilter, TokenRules
from tests.kernels.test_kernels import back_end

VOCABULARY = 1501


@pytest.fixture(params=["reference", *usable_instruction_sets()])
def make_sampler(request):
    """Gives a function from logits, seats and draws to tokens."""
    cpu, name = torch.device("cpu"), request.param
    kernels = ReferenceKernels(cpu, torch.float32) if name == "reference" else CpuKernels(torch.float32, name)

    def make_sampler(batch_slots, vocabulary=VOCABULARY, **options):
        batch = sampler.Sampler(kernels, batch_slots, vocabulary, **options)

        def sample(logits, batch_slots, draws):
            sampling = batch.prepare(staging := StagingBuffer(), np.array(batch_slots), dict(enumerate(draws)))
            staging.send(cpu)
            sampled = batch.sample(logits.clone(), sampling, staging)()
            return [sampled.of(row) for row in range(len(logits))]

        return sample

    return make_sampler


def distribution(logits, params, prompt, answer):
    logits, seen = logits[None].clone(), torch.tensor([prompt + answer])
    for token, bias in params.logit_bias.items():
        logits[0, token] += bias
    logits = transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)(seen, logits)
    for token in set(answer):
        logits[0, token] -= params.presence_penalty + params.frequency_penalty * answer.count(token)
    if not params.temperature:
        return (logits[0] == logits.max()).double()
    warpers = [transformers.TemperatureLogitsWarper(params.temperature)]
    warpers += [transformers.TopKLogitsWarper(params.top_k)] if params.top_k > 0 else []
    warpers += [transformers.TopPLogitsWarper(params.top_p), transformers.MinPLogitsWarper(params.min_p)]
    return transformers.LogitsProcessorList(warpers)(seen, logits)[0].double().softmax(0)


def random_params(rng):
    return SamplingParams(
        temperature=rng.choice([0, 0.3, 1.0, 1.7]),
        top_k=rng.choice([-1, 0, 1, 7, 900, 5000]),
        top_p=rng.choice([1.0, 1.0, 0.95, 0.4, 0.0]),
        min_p=rng.choice([0.0, 0.0, 0.2]),
        repetition_penalty=rng.choice([1.0, 1.0, 1.6, 0.5]),
        presence_penalty=rng.choice([0, 0, 1.5]),
        frequency_penalty=rng.choice([0, 0, -0.7, 2]),
        logit_bias=rng.choice([{}, {3: 4.0, 5: -100}]),
        logprobs=rng.choice([None, 0, 3]),
    )


@pytest.mark.parametrize("seed", range(30))
def test_each_row_is_drawn_from_its_own_distribution(make_sampler, seed):
    rng, rows = random.Random(seed), 1 + seed % 7
    torch.manual_seed(seed)
    batch, batch_slots = make_sampler(8), rng.sample(range(8), rows)
    params = [random_params(rng) for _ in range(rows)]
    histories = [(rng.choices(range(8), k=4), rng.choices(range(8), k=rng.randrange(3))) for _ in range(rows)]
    for index in range(6):
        logits = torch.randn(rows, VOCABULARY) * rng.choice([0.5, 2])
        logits[:, :8] += 6  # so that the penalised tokens matter
        draws = [Sample(params[row], row, index, (), None if index else histories[row]) for row in range(rows)]
        for row, (token,) in enumerate(batch(logits, batch_slots, draws)):
            chances = distribution(logits[row], params[row], *histories[row])
            below = chances[: token.id].sum()
            (point,) = sampler.uniform(np.array([sampler.stream_of(row)], np.uint64), np.array([index], np.uint64))
            assert chances[token.id] > 0
            assert below - 1e-5 <= point <= below + chances[token.id] + 1e-5
            histories[row][1].append(token.id)
            own = logits[row].log_softmax(0)
            if params[row].logprobs is None:
                assert token.logprob is None
            else:
                assert token.logprob == pytest.approx(own[token.id].item(), abs=1e-5)
                assert [other for other, _ in token.top] == own.topk(params[row].logprobs).indices.tolist()


@pytest.mark.parametrize("varying", ["seed", "index"])
def test_draws_have_the_right_frequencies(make_sampler, varying):
    chances, rows = torch.tensor([0.5, 0.3, 0.15, 0.05]), 4000
    logits = torch.full((rows, VOCABULARY), -torch.inf)
    logits[:, 10:14] = chances.log()
    params = SamplingParams(temperature=1)
    draws = [Sample(params, *((row, 0) if varying == "seed" else (0, row)), (), None) for row in range(rows)]
    tokens = torch.tensor([token.id for (token,) in make_sampler(rows)(logits, range(rows), draws)])
    counts = torch.bincount(tokens - 10)
    assert ((counts - rows * chances) ** 2 / (rows * chances)).sum() < 16.3  # chi-squared, 3 degrees, p = 0.001


@pytest.mark.parametrize("vocabulary", [3, 257, 50000])
def test_filters_keep_what_transformers_keeps_from_flat_and_peaked_rows(make_sampler, vocabulary):
    torch.manual_seed(0)
    filters = [(0, 0.9), (0, 0.05), (0, 0.999), (2, 1.0), (40, 0.7), (vocabulary - 1, 0.5), (0, 0.0)]
    params = [
        SamplingParams(temperature=0.8, top_k=k, top_p=p, min_p=0, repetition_penalty=1, logprobs=2) for k, p in filters
    ]
    sample = make_sampler(len(params), vocabulary, processed_logprobs=True)
    for spread in 0.01, 1, 8:
        logits = torch.randn(len(params), vocabulary) * spread
        tokens = sample(logits, range(len(params)), [Sample(each, 0, 0, (), None) for each in params])
        for row, (token,) in enumerate(tokens):
            expected = distribution(logits[row], params[row], [0], []).log()
            one_more = 1.5 / expected.isfinite().sum().item()  # on the edge of a wide nucleus, rounding decides
            assert token.logprob == pytest.approx(expected[token.id].item(), abs=1e-4 + one_more * (one_more < 1e-3))


@pytest.mark.parametrize("temperature", [0, 1])
def test_rows_that_are_not_finite_get_no_token_and_ties_go_to_the_first(make_sampler, temperature):
    logits = torch.full((6, VOCABULARY), -50.0)
    logits[0, -1], logits[1, 700], logits[2], logits[3, 0] = torch.nan, torch.inf, -torch.inf, torch.nan
    logits[4, -1], logits[5, [300, 1499]] = 0, 0
    draws = [Sample(SamplingParams(temperature=temperature * (row < 5)), 0, 0, (), None) for row in range(6)]
    tokens = [[token.id for token in own] for own in make_sampler(6)(logits, range(6), draws)]
    assert tokens == [[], [], [], [], [VOCABULARY - 1], [300]]


def test_tokens_tied_with_the_last_of_top_k_count_for_top_p(make_sampler):
    """Ties are common among bfloat16 logits. Top-k keeps all six, so the best alone has under half of the mass."""
    logits = torch.full((1, VOCABULARY), -50.0)
    logits[0, :6] = torch.tensor([0.0] + [-1.0] * 5)
    params = SamplingParams(temperature=1, top_k=2, top_p=0.5, logprobs=9)
    ((token,),) = make_sampler(1, processed_logprobs=True)(logits, [0], [Sample(params, 0, 0, (), None)])
    assert len(token.top) == 6


@pytest.fixture
def triton(monkeypatch):
    pytest.importorskip("triton")
    kernels = back_end("triton", "float32", monkeypatch)
    kernels.most_sampled_logits = 512  # three blocks, the last of them cut short
    return kernels


def test_the_triton_sampler_follows_allowed_tokens_and_bad_words(triton):
    """The rules know fewer tokens than the logits have, as with an adapter that adds none."""
    rules = TokenRules(1490, [31, 700, 1489], [[31, 31], [31, 700, 31], [700, 700]])
    logits = torch.full((3, VOCABULARY), 99.0, device=triton.device)
    logits[:, [31, 700, 1489]] = torch.tensor([60.0, 30, 0], device=triton.device)
    logits[2, 5] = 200
    filters = [TokenFilter(rules, None, (), 0), TokenFilter(rules, None, (), 0), None]
    params = [SamplingParams(temperature=temperature, top_p=0.9) for temperature in (0, 1, 0)]
    batch = sampler.Sampler(triton, 3, VOCABULARY)
    answers = []
    for index in range(4):
        samples = {row: Sample(params[row], 0, index, (), None, constraint=filters[row]) for row in range(3)}
        metadata = batch.prepare(staging := StagingBuffer(), np.arange(3), samples)
        staging.send(triton.device)
        answers.append(batch.sample(logits.clone(), metadata, staging)().ids)
    assert answers == [[token, token, 5] for token in (31, 700, 1489, 31)]


def test_the_triton_sampler_gives_torch_s_tokens_and_weights(triton):
    """The spreads put floors on both sides of the first pivot. Logits are rounded to bfloat16, and so have ties."""
    rng = random.Random(0)
    filters = [(0, 1, 0), (0, 0.9, 0), (40, 1, 0), (1400, 0.6, 0), (3, 0.999, 0.05), (0, 0, 0), (0, 0.999999, 0)]
    settings = [(rng.choice([0.6, 1.4]), *own, rng.random()) for own in filters * 3]
    spreads = [spread for spread in (0.02, 2, 9) for _ in filters]
    settings += [(1, 0, 1, 0, 0), (1, 0, 0.5, 0, 1 - 2**-48), (0, 5, 0.5, 0, 0.9), *[(1, 0, 1, 0, 0.5)] * 3]
    spreads += [1] * 6
    logits = (torch.randn(len(settings), VOCABULARY) * torch.tensor(spreads)[:, None]).bfloat16().float()
    logits[-4, [700, 1300]] = 9
    logits[-3, -1] = torch.nan
    logits[-2, 600] = torch.inf
    masks = torch.randint(-(2**31), 2**31, (3, 50), dtype=torch.int32)
    masks[-1] = 0

    def sample(kernels):
        own = logits.to(kernels.device, copy=True)
        table = torch.tensor(settings, dtype=torch.float64, device=own.device)
        masked = torch.tensor([8, 2, len(own) - 1], device=own.device), masks.to(own.device)
        tokens = torch.empty(len(own), dtype=torch.int32, device=own.device)
        kernels.sample(tokens, own, SamplingInputs(table, table[:, 0].nonzero()[:, 0], 1400, True, masked))
        return tokens.tolist(), own[:-3].cpu()

    tokens, weights = sample(triton)
    expected_tokens, expected_weights = sample(ReferenceKernels(torch.device("cpu"), torch.float32))
    assert tokens == expected_tokens
    assert tokens[-4:] == [700, -1, -1, -1]
    torch.testing.assert_close(weights, expected_weights, rtol=1e-5, atol=1e-30)


def test_the_triton_penalties_are_torch_s(triton):
    logits = torch.randn(4, VOCABULARY)
    fields = {
        "rows": torch.tensor([3, 1]),
        "amounts": torch.tensor([[1.5, 0.25, 1], [0.5, -2, 0.125]]),
        "drafts": torch.tensor([[7, 1400, 7], [0, -1, -1]]),
        "batch_slots": torch.tensor([1, 2, 4, 0]),
        "seen": torch.randint(-6, 6, (5, VOCABULARY), dtype=torch.int32).clamp(min=0),
    }
    own = logits.to(triton.device, copy=True)
    triton.penalise(own, Penalties(**{name: value.to(triton.device) for name, value in fields.items()}))
    ReferenceKernels(torch.device("cpu"), torch.float32).penalise(logits, Penalties(**fields))
    torch.testing.assert_close(own.cpu(), logits)


def test_n_choices_differ_and_a_seed_repeats_them(start, lm):
    engine = start(lm)

    def answers(seed):
        result = engine.generate("x" * 40, "A", n=3, seed=seed, max_tokens=12, ignore_eos=True)
        return [tuple(choice.token_ids) for choice in result.choices]

    assert answers(1) == answers(1)
    assert len({*answers(1), *answers(2), *answers(None), *answers(None)}) == 12
