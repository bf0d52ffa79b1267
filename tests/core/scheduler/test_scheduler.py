"""The scheduler drives a simulated device whose answers depend on every page, slot and encoder output that it reads."""

import itertools
import pickle
import random
from collections import deque
from dataclasses import replace

import pytest

from polyrank.core.kv_cache.groups import NULL_PAGE, CacheGroup, peak_pages
from polyrank.core.request import SamplingParams
from polyrank.core.scheduler.admission import ADAPTER_PATIENCE
from polyrank.core.scheduler.limits import SchedulerLimits
from polyrank.core.scheduler.ngram_proposer import SpeculativeConfig
from polyrank.core.scheduler.output import LAST_SAMPLED, Drop, Encode, Project, Supply, Token
from polyrank.core.scheduler.scheduler import Scheduler
from polyrank.core.scheduler.sequence import Sequence
from polyrank.lora.adapter import Adapter, Manifest
from polyrank.lora.plan import AdapterPlan
from polyrank.lora.targets import ALORA, DECODER, projector_of, tower_of
from polyrank.multimodal.item import MediaData, MediaItem, Positions, Stage
from polyrank.tenants.scope import Scope
from tests.support.engines import Repeater

PAGE, POISON = 4, 99
TOWER, PROJECTOR = tower_of("image"), projector_of("image")
ROOMY = SchedulerLimits(8, 64, 4, 200, PAGE, adapter_slots=4, adapter_pages=20, encoder_rows=99, feature_values=99)


def fake_adapter(digest, page_count=1, touches=(DECODER,), **fields):
    """Its weights are its digest."""
    parts = tuple((*part, digest.encode().hex()) for part in touches)
    return Adapter(Manifest(digest=digest, parts=parts, **fields), page_count)


def mix(*values):
    return hash(values)


def weights(plan, *parts):
    return tuple((int(adapter.digest), scale) for adapter, scale in plan.acting_on(*parts).stack)


def acting_at(sequence, at):
    """An activated LoRA's trigger is one token here. Until then it has a scale of 0, or is absent."""
    prompt, stack = sequence.tokens[: sequence.prompt_length], []
    for adapter, scale in sequence.plan.acting_on(DECODER, ALORA).stack:
        trigger = adapter.manifest.trigger
        asleep = trigger and (trigger[0] not in prompt or trigger[0] in prompt[at + 1 :])
        if not asleep or DECODER in adapter.parts:
            stack.append((int(adapter.digest), 0.0 if asleep else scale))
    return tuple(stack)


def naive_embeddings(item, plan):
    rows = item.data.values or [mix(piece, weights(plan, TOWER)) for piece in item.data.pieces]
    if item.data.stage is Stage.EMBEDS:
        return rows
    return [mix(row, len(item.variant), weights(plan, PROJECTOR)) for row in rows]


def horizon(media, at):
    """How many positions the one `at` attends to."""
    return max([at + 1, *(block.stop for positions in media for block in positions.blocks if at in block)])


def oldest(window, at):
    return max(0, at + 1 - window) if window else 0


def column_windows(limits):
    """The simulated model has two layers for each column of the block tables."""
    return [group.window for group in limits.cache_groups for _ in range(group.columns)]


def naive_next(sequence, tokens, limits):
    """The token after `tokens`, with no cache and no batch."""
    inputs, media = list(tokens), [item.positions for item in sequence.media]
    for item in sequence.media:
        for row, at in zip(naive_embeddings(item, sequence.plan), item.positions.within(0, len(tokens)), strict=True):
            inputs[at] = row
    offset = limits.rope_switch if limits.rope_switch and len(tokens) > limits.rope_switch else 0
    first = [mix(value, offset + at, acting_at(sequence, at)) for at, value in enumerate(inputs)]
    layers = []
    for window in column_windows(limits):
        second = [mix(*first[oldest(window, at) : horizon(media, at)]) for at in range(len(first))]
        layers.append(mix(*second[oldest(window, len(first) - 1) :]))
    return mix(*layers) % 3


def naive_answer(sequence, limits):
    tokens = sequence.tokens[: sequence.prompt_length]
    while len(tokens) - sequence.prompt_length < sequence.max_tokens:
        tokens.append(naive_next(sequence, tokens, limits))
        if tokens[-1] in sequence.stop_tokens:
            break
    return tokens[sequence.prompt_length :]


class Simulation:
    def __init__(self, limits, depth=1, speculation=None):
        self.limits, self.depth, self.speculation = limits, depth, speculation
        self.scheduler = Scheduler(limits)
        self.in_flight, self.sequences, self.answers, self.errors = deque(), {}, {}, set()
        self.kv, self.slots, self.adapter_pages, self.encoded, self.last = ({}, {}), {}, {}, {}, {}
        self.computed, self.copying, self.repeater = 0, deque(), Repeater()

    def add(self, tokens, max_tokens=4, adapter=None, **fields):
        plan = fields.pop("plan", AdapterPlan(((adapter, 1.0),) if adapter else ())).triggered_by(tokens)
        sequence = Sequence(list(tokens), SamplingParams(), max_tokens, plan=plan, **fields)
        sequence.weights = {each.digest: each.digest for each in plan.adapters}
        self.sequences[sequence.id], self.answers[sequence.id] = sequence, []
        self.scheduler.add(sequence)
        return sequence

    def turn(self):
        step = self.scheduler.schedule()
        assert step or self.in_flight or self.copying or not self.busy, "Nothing can move"
        if self.copying and (not step or self.scheduler.step_number % 3 == 0):
            self.copy(load := self.copying.popleft())
            self.scheduler.adapters.land(load.number)
        if step and self.limits.stages > 1:  # its first stage cannot know what the last is about to draw
            self.last = dict(zip(step.decode_slots, step.decode_tokens, strict=True))
            assert not any(LAST_SAMPLED in chunk.tokens for chunk in step.chunks)
        if step:
            original, step = step, replace(step, chunks=self.repeater.chunks(step), decode_slots=[])
            assert (
                sum(len(chunk.tokens) for chunk in step.chunks) <= self.limits.step_tokens + self.limits.longest_block
            )
            assert sum(bool(chunk.sample) for chunk in step.chunks) <= self.limits.sequences
            assert (
                sum(len(each.tiles) for each in step.encoder_ops if isinstance(each, Encode)) <= self.limits.step_tiles
            )
            self.in_flight.append((original, self.execute(pickle.loads(pickle.dumps(step)))))
        if self.in_flight and (not step or len(self.in_flight) >= self.depth):
            done, result = self.in_flight.popleft()
            if result is None:
                self.in_flight.clear()
                self.encoded.clear()
                self.copying.clear()
                self.errors |= {progress.sequence for progress in self.scheduler.recover(done, "poison")}
            for progress in self.scheduler.commit(done, result) if result is not None else []:
                self.answers[progress.sequence] += [token.id for token in progress.tokens]
        self.scheduler.check()
        return step

    @property
    def busy(self):
        return bool(self.scheduler.running or self.scheduler.waiting or self.copying or self.in_flight)

    def finish(self):
        for _ in range(20000):
            if not self.busy:
                return
            self.turn()
        pytest.fail("It never finished")

    def read_stack(self, stack):
        """By slot, and only if no other adapter has been given its pages."""
        loads = [self.slots[slot] for slot, _ in stack]
        assert all(self.adapter_pages[page] == load.packed for load in loads for page in load.pages)
        return tuple((int(load.packed), scale) for load, (_, scale) in zip(loads, stack, strict=True))

    def execute(self, step):
        if any(POISON in chunk.tokens for chunk in step.chunks) or any(r is None for _, r in self.in_flight):
            return None
        for load in step.loads:
            self.adapter_pages |= dict.fromkeys(load.pages)
            (self.copying.append if load.background else self.copy)(load)
        for order in step.encoder_ops:
            self.encode(order)
        for layer in self.kv:
            layer.update(
                {(to, place): layer.get((source, place)) for source, to in step.copies for place in range(PAGE)}
            )

        windows = column_windows(self.limits)

        def places(chunk, column, start, stop):
            return [(chunk.pages[at // PAGE * len(windows) + column], at % PAGE) for at in range(start, stop)]

        def attend(layer, chunk, column, at, stop):
            return mix(*map(self.kv[layer].get, places(chunk, column, oldest(windows[column], at), stop)))

        for chunk in step.chunks:
            inputs = {at: self.last[chunk.batch_slot] if token == LAST_SAMPLED else token
                      for at, token in enumerate(chunk.tokens, chunk.start)}  # fmt: skip
            for key, positions in chunk.media:
                for at in positions.within(chunk.start, chunk.end):
                    inputs[at] = self.encoded[key][positions.count_before(at)]
            stack = self.read_stack(chunk.stack)
            for column in range(len(windows)):
                for at, place in enumerate(places(chunk, column, chunk.start, chunk.end), chunk.start):
                    assert place[0] != NULL_PAGE
                    self.kv[0][place] = mix(inputs[at], chunk.rope_offset + at, stack)
            self.computed += len(inputs)
        for chunk, column in itertools.product(step.chunks, range(len(windows))):
            media = [positions for _, positions in chunk.media]
            for at, place in enumerate(places(chunk, column, chunk.start, chunk.end), chunk.start):
                self.kv[1][place] = attend(0, chunk, column, at, horizon(media, at))
        result = {}
        for chunk in (chunk for chunk in step.chunks if chunk.sample):
            assert chunk.sample.index == chunk.end - self.sequences[chunk.sequence].prompt_length
            layers = [attend(1, chunk, column, chunk.end - 1, chunk.end) for column in range(len(windows))]
            result.setdefault(chunk.sequence, []).extend(self.sample(chunk, mix(*layers) % 3))
        return result

    def copy(self, load):
        self.slots[load.slot] = load
        self.adapter_pages |= dict.fromkeys(load.pages, load.packed)

    def encode(self, order):
        match order:
            case Drop(key):
                self.encoded.pop(key, None)
            case Encode(key, _, pieces, _, stack):
                self.encoded.setdefault(key, []).extend(mix(piece, self.read_stack(stack)) for piece in pieces)
            case Project(key, _, features, _, variant, stack):
                rows = self.encoded[features] if isinstance(features, bytes) else features
                self.encoded[key] = [mix(row, len(variant), self.read_stack(stack)) for row in rows]
            case Supply(key, _, rows):
                self.encoded[key] = rows

    def sample(self, chunk, token):
        self.last[chunk.batch_slot] = token
        tokens = [self.last[chunk.batch_slot]]
        if self.speculation and self.speculation.random() < 0.3:
            answer = naive_answer(self.sequences[chunk.sequence], self.limits)
            tokens += answer[chunk.sample.index + 1 :][:2]
        return [Token(token) for token in tokens]


def image(number, start, stage=Stage.INPUTS, joint=False, variant=""):
    """Its pieces are a row each. Text tokens come between them, unless they attend to each other both ways."""
    rows = tuple((number, n) for n in range(1 + number))
    mask = b"\0" + b"\1" * len(rows) + b"\0" * len(rows) if joint else b"\0" + b"\1\0" * len(rows)
    data = MediaData(stage, (len(rows),), rows) if stage is Stage.INPUTS else MediaData(stage, (len(rows),), (), rows)
    return MediaItem("image", bytes([number, stage]), Positions(start, mask, joint=joint), data, variant)


WINDOWED = [
    (CacheGroup(), CacheGroup(5, columns=2)),
    (CacheGroup(3), CacheGroup(columns=2), CacheGroup(8)),
    (CacheGroup(6),),
]
SCOPES = [
    Scope(),
    Scope(),
    Scope(salt="s"),
    Scope("b", weight=3),
    Scope("c", sharing="group:g"),
    Scope("d", sharing="group:g"),
]


def add_random_sequence(simulation, rng):
    adapters = [fake_adapter(str(n), 1 + n % 3) for n in range(4)]
    adapters += [
        fake_adapter("4", 2, (TOWER,)),
        fake_adapter("5", 1, (TOWER, DECODER)),
        fake_adapter("6", 1, (PROJECTOR,)),
    ]
    adapters += [fake_adapter("7", 1, (ALORA,), trigger=(1,)), fake_adapter("8", 2, (ALORA,), trigger=(0,))]
    adapters.append(fake_adapter("9", 1, (DECODER, ALORA), trigger=(1,), alters=("decoder",)))
    stack = rng.sample(adapters, rng.choice([0, 0, 1, 1, 1, 2]))
    tokens, media = [0] * rng.choice([0, 9]) + rng.choices(range(2), k=rng.randint(1, 4)), []
    for _ in range(rng.choice([0, 0, 1, 2])):
        stage, variant = rng.choice([Stage.INPUTS, Stage.INPUTS, *Stage]), rng.choice(["", "", "other"])
        media.append(image(rng.randrange(3), len(tokens), stage, bool(simulation.limits.longest_block), variant))
        tokens += [7] * len(media[-1].positions.mask)
    return simulation.add(
        tokens + [POISON] * (rng.random() < 0.02),
        max_tokens=rng.randint(1, 13),
        plan=AdapterPlan(
            tuple((adapter, 1.0 if adapter.manifest.alters else rng.choice([1.0, 1.0, 0.5])) for adapter in stack)
        ),
        media=tuple(media),
        stop_tokens=frozenset(rng.choice([(), (), (2,)])),
        scope=rng.choice(SCOPES),
        boundaries=rng.choice([(), (1,), (min(9, len(tokens)),)]),
    )


@pytest.mark.parametrize("seed", range(340))
def test_every_answer_is_the_naive_one_and_nothing_leaks(seed, monkeypatch):
    monkeypatch.setattr("polyrank.core.scheduler.preemption.GRACE", 4)
    monkeypatch.setattr("polyrank.core.scheduler.preemption.TIME_SLICE", 12)
    rng = random.Random(seed)
    batch_slots = rng.choice([1, 3, 8])
    limits = SchedulerLimits(
        sequences=batch_slots,
        step_tokens=batch_slots + rng.choice([0, 3, 40]),
        step_tiles=rng.choice([1, 5]),
        kv_pages=rng.choice([11, 16, 60]),
        page_tokens=PAGE,
        adapter_slots=rng.choice([2, 4]),
        adapter_pages=rng.choice([5, 9]),
        encoder_rows=rng.choice([1, 4, 50]),
        feature_values=rng.choice([0, 4, 50]),
        longest_block=rng.choice([0, 3]),
        prefix_caching=rng.random() < 0.85,
        rope_switch=rng.choice([None, 14]),
        step_load_pages=rng.choice([0, 2, 99]),
        speculation=SpeculativeConfig(prompt_lookup_min=1) if seed % 3 == 1 else None,
    )
    depth = rng.randint(1, 3)
    if seed >= 260:  # a pipeline
        limits = replace(limits, stages=(depth := depth + 1))
    if seed % 5 < 2:  # sliding windows, with as little room as the longest sequence may need
        limits = replace(limits, cache_groups=rng.choice(WINDOWED))
        least = peak_pages(limits.cache_groups, 44, limits.max_chunk, PAGE)
        limits = replace(limits, kv_pages=least + rng.choice([0, 9, 150]))
    simulation = Simulation(limits, depth, speculation=rng if seed % 3 == 0 else None)
    simulation.scheduler.pin(rng.sample("0123", rng.choice([0, 0, 1, 3])))
    for _ in range(30):
        add_random_sequence(simulation, rng)
        for _ in range(rng.choice([0, 0, 1, 6])):
            simulation.turn()
        if rng.random() < 0.2:
            simulation.scheduler.abort(rng.choice(list(simulation.sequences.values())))
    simulation.finish()

    for number, sequence in simulation.sequences.items():
        answer, expected = simulation.answers[number], naive_answer(sequence, limits)
        if sequence.finish == "abort":
            assert answer == expected[: len(answer)]
        else:
            assert (number in simulation.errors) == (POISON in sequence.tokens)
            assert answer == ([] if number in simulation.errors else expected)
    scheduler = simulation.scheduler
    assert scheduler.kv.pool.available == limits.kv_pages
    assert scheduler.encoder_cache.embeddings.held == scheduler.encoder_cache.features.held == 0
    assert sum(map(len, simulation.encoded.values())) <= max(limits.encoder_rows, 3) + max(limits.feature_values, 3)
    for digest in "0123456789":
        scheduler.adapters.evict(digest)
    assert scheduler.adapters.residency.used_pages == 0


@pytest.mark.parametrize("step_tokens", [8, 200])
@pytest.mark.parametrize("media", [(), (image(2, 0),)])
def test_identical_prompts_that_arrive_together_are_computed_once(step_tokens, media):
    simulation = Simulation(replace(ROOMY, step_tokens=step_tokens, step_tiles=1))
    for _ in range(5):
        simulation.add(range(41), max_tokens=1, media=media)
    simulation.finish()
    assert simulation.computed == 41 + 4
    assert simulation.scheduler.counts.encoder_runs == len(media)


def test_scopes_share_nothing():
    simulation, sequences = Simulation(ROOMY), []
    for scope in Scope(), Scope(salt="a"), Scope("other", sharing="private"), Scope(salt="a"):
        sequences.append(simulation.add(range(11), scope=scope, media=(image(0, 2),)))
        simulation.finish()
    assert [sequence.cached_tokens for sequence in sequences] == [0, 0, 0, 10]
    assert simulation.scheduler.counts.encoder_runs == 3


def test_a_long_prompt_or_a_large_image_stalls_no_stream():
    """vllm#9238"""
    simulation = Simulation(replace(ROOMY, step_tokens=8, step_tiles=1))
    large = simulation.add([7] * 90, media=(image(20, 0),))
    stream = simulation.add([1], max_tokens=99)
    steps = 0
    while not simulation.answers[large.id]:
        simulation.turn()
        steps += 1
    assert len(simulation.answers[stream.id]) == steps > 21


def test_an_adapter_without_a_slot_starts_within_the_bound_and_delays_no_base_request():
    """sglang#15129: one slot and endless traffic for another adapter."""
    simulation, busy, length = Simulation(replace(ROOMY, adapter_slots=1)), fake_adapter("1"), 4
    simulation.add([1], length, busy)
    simulation.turn()
    waiter = simulation.add([1], length, fake_adapter("2"))
    for _ in range(ADAPTER_PATIENCE + length + 1):
        simulation.add([1], length, busy)
        base = simulation.add([2], max_tokens=1)
        simulation.turn()
        assert base.finish == "length"
    assert simulation.answers[waiter.id]


def test_the_least_recently_used_adapter_is_evicted():
    simulation, loads = Simulation(replace(ROOMY, adapter_slots=2)), []
    for digest in "121312":
        simulation.add([1], 1, fake_adapter(digest))
        loads.append(len(simulation.turn().loads))
    assert loads == [1, 1, 0, 1, 0, 1]


def test_a_pinned_adapter_stays_unless_a_request_could_never_run():
    simulation, loads = Simulation(replace(ROOMY, adapter_slots=2, adapter_pages=4)), []
    simulation.scheduler.pin({"1"})
    for digest, pages in zip("1231411", [1, 1, 1, 1, 4, 1, 1], strict=True):
        simulation.add([1], 1, fake_adapter(digest, pages))
        loads.append(len(simulation.turn().loads))
    assert loads == [1, 1, 1, 0, 1, 1, 0]
    for digest in "23":
        simulation.add([1], 9, fake_adapter(digest))
    assert len(simulation.turn().chunks) == 1  # the other waits, though evicting the pinned one would make room


def test_a_queued_request_s_adapter_is_loaded_ahead_and_a_copy_delays_nobody_else():
    simulation = Simulation(replace(ROOMY, sequences=2))
    stream = simulation.add([1], 30)
    simulation.turn()
    cold, warm = simulation.add([1], 1, fake_adapter("1")), simulation.add([2], 9)
    queued = simulation.add([1], 1, fake_adapter("2"))
    step = simulation.turn()
    assert [load.background for load in step.loads] == [True, True]
    assert step.sequences == {stream.id, warm.id}
    while not simulation.answers[queued.id]:
        assert not simulation.turn().loads
    assert simulation.answers[cold.id]


def test_activated_loras_share_the_base_s_kv_up_to_their_triggers():
    simulation, document = Simulation(ROOMY), [5, 6] * 20
    for digest in "123":
        simulation.add([*document, 1, 2], 1, fake_adapter(digest, 1, (ALORA,), trigger=(1,)))
    simulation.add([*document, 1, 2], 1)
    simulation.finish()
    assert simulation.computed == 40 + 4 * 2


def test_pages_are_freed_only_when_the_last_step_on_them_commits():
    scheduler = Scheduler(ROOMY)
    sequence = Sequence([1, 2, 3, 4], SamplingParams(), max_tokens=9)
    scheduler.add(sequence)
    first, second = scheduler.schedule(), scheduler.schedule()
    assert list(second.chunks[0].tokens) == [LAST_SAMPLED]
    scheduler.abort(sequence)
    assert scheduler.commit(first, {sequence.id: [Token(1)]}) == []
    assert scheduler.kv.pool.available == ROOMY.kv_pages - 2
    scheduler.commit(second, {sequence.id: [Token(1)]})
    assert scheduler.kv.pool.available == ROOMY.kv_pages


SLIDING = replace(ROOMY, kv_pages=400, step_tokens=8, cache_groups=(CacheGroup(), CacheGroup(8, columns=3)))


@pytest.mark.parametrize("depth", [1, 2])
def test_a_sliding_window_holds_only_its_own_pages_in_prefill_and_in_decode(depth):
    simulation = Simulation(SLIDING, depth)
    sequence = simulation.add(range(100, 200), max_tokens=40)
    held = []
    while not sequence.finish:
        simulation.turn()
        held.append(SLIDING.kv_pages - simulation.scheduler.kv.pool.available)
    assert max(held) <= peak_pages(SLIDING.cache_groups, 140, 8, PAGE) == 35 + 3 * 5
    assert held[-3] <= 35 + 3 * 3


@pytest.mark.parametrize("scope", [Scope(), Scope("another")], ids=["own", "at a boundary"])
def test_a_prefix_matches_far_behind_the_window_of_the_prompt_that_computed_it(scope):
    simulation = Simulation(SLIDING)
    simulation.add(range(100, 200), boundaries=(30,))
    simulation.finish()
    later = simulation.add([*range(100, 130), 1, 2], scope=scope, boundaries=(30,))
    simulation.finish()
    assert later.cached_tokens == 30
    assert simulation.answers[later.id] == naive_answer(later, SLIDING)


def test_a_prefix_whose_window_was_evicted_is_computed_once_more_and_then_matches_again():
    simulation = Simulation(replace(SLIDING, kv_pages=80))
    cached = []
    for tokens in range(100, 200), [*range(100, 118), 1], [*range(100, 118), 2]:
        sequence = simulation.add(tokens, max_tokens=1)
        simulation.finish()
        cached.append(sequence.cached_tokens)
    assert cached == [0, 0, 18]
