"""A simulated device for the scheduler. Its answers depend on every page, slot, state and encoder output read."""

import functools
import itertools
import pickle
from collections import deque
from dataclasses import replace

import pytest

from polyrank.core.kv_cache.groups import NULL_PAGE
from polyrank.core.request import SamplingParams
from polyrank.core.scheduler.limits import SchedulerLimits
from polyrank.core.scheduler.output import LAST_SAMPLED, Drop, Encode, Project, RunnerOutput, Supply, Token
from polyrank.core.scheduler.scheduler import Scheduler
from polyrank.core.scheduler.sequence import Sequence
from polyrank.lora.adapter import Adapter, Manifest
from polyrank.lora.plan import AdapterPlan
from polyrank.lora.targets import ALORA, DECODER, projector_of, tower_of
from polyrank.multimodal.item import MediaData, MediaItem, Positions, Stage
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


def acting_by_position(sequence, length):
    """An activated LoRA's trigger is one token here. Until then it has a scale of 0, or is absent."""
    prompt = sequence.tokens[: sequence.prompt_length]
    stacks = [()] * length
    for adapter, scale in sequence.plan.acting_on(DECODER, ALORA).stack:
        trigger = adapter.manifest.trigger
        awake = ((int(adapter.digest), scale),)
        asleep = ((int(adapter.digest), 0.0),) if DECODER in adapter.parts else ()
        for at in range(length):
            is_asleep = trigger and (trigger[0] not in prompt or trigger[0] in prompt[at + 1 :])
            stacks[at] += asleep if is_asleep else awake
    return stacks


def naive_embeddings(item, plan):
    rows = item.data.values or [mix(piece, weights(plan, TOWER)) for piece in item.data.pieces]
    if item.data.stage is Stage.EMBEDS:
        return rows
    return [mix(row, len(item.variant), weights(plan, PROJECTOR)) for row in rows]


def horizons(media, span):
    """For each position in the span, how many positions it attends to."""
    ends = {at: at + 1 for at in span}
    for positions in media:
        for block in positions.blocks:
            ends.update((at, block.stop) for at in block if at in span)
    return ends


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
    stacks = acting_by_position(sequence, len(inputs))
    first = [mix(value, offset + at, stacks[at]) for at, value in enumerate(inputs)]
    ends = horizons(media, range(len(first)))
    layers = []
    for window in column_windows(limits):
        second = [mix(*first[oldest(window, at) : end]) for at, end in ends.items()]
        layers.append(mix(*second[oldest(window, len(first) - 1) :]))
    if limits.snapshot_pages:
        layers.append(functools.reduce(mix, first, 0))
    return mix(*layers) % 3


def naive_answer(sequence, limits):
    tokens = sequence.tokens[: sequence.prompt_length]
    while len(tokens) - sequence.prompt_length < sequence.max_tokens:
        tokens.append(naive_next(sequence, tokens, limits))
        if tokens[-1] in sequence.stop_tokens:
            break
    return tokens[sequence.prompt_length :]


def runner_output(step, result):
    """As from a real runner, a decode's one token goes as integers."""
    with_chunks = {chunk.sequence for chunk in step.chunks}
    plain = [number for number, tokens in result.items() if len(tokens) == 1 and number not in with_chunks]
    others = {number: tokens for number, tokens in result.items() if number not in plain}
    return RunnerOutput(plain, [result[number][0].id for number in plain], others)


class Simulation:
    def __init__(self, limits, depth=1, speculation=None):
        self.limits, self.depth, self.speculation = limits, depth, speculation
        self.scheduler = Scheduler(limits)
        self.in_flight, self.sequences, self.answers, self.errors = deque(), {}, {}, set()
        self.kv, self.slots, self.adapter_pages, self.encoded, self.last = ({}, {}), {}, {}, {}, {}
        self.computed, self.copying, self.repeater = 0, deque(), Repeater()
        self.states = {}  # the recurrent layer's, by batch slot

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
            else:
                for progress in self.scheduler.commit(done, runner_output(done, result)).expanded():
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
        for save in step.saves:
            assert len(save.pages) == self.limits.snapshot_pages
            for layer in self.kv:
                layer.update(dict.fromkeys(itertools.product(save.pages, range(PAGE)), self.states[save.batch_slot]))
        for restore in step.restores:
            (self.states[restore.batch_slot],) = {
                self.kv[0][at] for at in itertools.product(restore.pages, range(PAGE))
            }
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
            if self.limits.snapshot_pages:
                values = (mix(value, chunk.rope_offset + at, stack) for at, value in inputs.items())
                before = self.states[chunk.batch_slot] if chunk.start else 0
                self.states[chunk.batch_slot] = functools.reduce(mix, values, before)
            self.computed += len(inputs)
        for chunk, column in itertools.product(step.chunks, range(len(windows))):
            ends = horizons([positions for _, positions in chunk.media], range(chunk.start, chunk.end))
            for at, place in enumerate(places(chunk, column, chunk.start, chunk.end), chunk.start):
                self.kv[1][place] = attend(0, chunk, column, at, ends[at])
        result = {}
        for chunk in (chunk for chunk in step.chunks if chunk.sample):
            assert chunk.sample.index == chunk.end - self.sequences[chunk.sequence].prompt_length
            layers = [attend(1, chunk, column, chunk.end - 1, chunk.end) for column in range(len(windows))]
            if self.limits.snapshot_pages:
                layers.append(self.states[chunk.batch_slot])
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
