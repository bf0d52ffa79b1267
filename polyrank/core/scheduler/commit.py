"""Takes in the outcome of a step: its tokens, or its failure."""

from collections import abc
from typing import Any

from polyrank.core.scheduler.output import (
    EngineOutput,
    Pool,
    Results,
    RunnerOutput,
    SchedulerOutput,
    Score,
    Scored,
    StepOutputs,
    Token,
    only_token,
)
from polyrank.core.scheduler.sequence import Sequence
from polyrank.core.scheduler.speculation import count_accepted
from polyrank.core.scheduler.state import SchedulerState

_NOT_FINITE = "The model's output is not finite for this request"


def commit(scheduler: SchedulerState, step: SchedulerOutput, result: RunnerOutput) -> StepOutputs:
    """Appends the sampled tokens, and frees the sequences that have ended. Steps must commit in order."""
    scheduler.progress.count_step(step.batch_slots, -1)
    _commit_prompt_work(scheduler, step, result.others)
    outputs = StepOutputs(list(result.sequences), list(result.tokens), _commit_pooled(scheduler, step, result.others))
    results = {**result.others, **_commit_fast_path(scheduler, outputs)}
    for number in sorted(step.other_sequences.union(key for key in results if isinstance(key, int))):
        sequence = scheduler.running[number]
        state = sequence.state
        if state.stale_steps:
            state.stale_steps -= 1
        elif number in results and not sequence.finish:
            _commit_tokens(scheduler, sequence, results[number], step.drafts.get(number, []), outputs)
        if sequence.finish and state.steps_in_flight:
            state.leave_fast_path()
        elif sequence.finish:
            scheduler.free(sequence)
    return outputs


def recover(scheduler: SchedulerState, failed: SchedulerOutput, error: str) -> list[EngineOutput]:
    """Starts over after a failed step. The steps after it are dropped, and nothing on the device is trusted any more.

    A sequence that failed alone gets the error. If there were several, each is tried again alone.
    """
    survivors = [sequence for sequence in scheduler.running.values() if not sequence.finish]
    in_step = failed.sequences
    involved = [sequence for sequence in survivors if sequence.id in in_step]
    outputs = []
    if len(in_step) > 1:
        scheduler.suspects.update(sequence for sequence in involved if not sequence.held)
    elif involved:
        (culprit,) = involved
        culprit.finish = "error"
        scheduler.suspects.discard(culprit)
        survivors.remove(culprit)
        outputs.append(EngineOutput(culprit.id, [], "error", error=error))
    for sequence in scheduler.running.values():
        del sequence.state
    scheduler.running.clear()
    scheduler.tenants.clear()
    for sequence in reversed(survivors):
        scheduler.requeue(sequence)
    scheduler.forget_device_state()
    return outputs


def _commit_fast_path(scheduler: SchedulerState, outputs: StepOutputs) -> Results:
    """Appends the tokens after which their sequences just go on. Moves the others from `outputs` to its result."""
    running = scheduler.running
    left: dict[Any, tuple[Token]] = {}
    for number, token in zip(outputs.sequences, outputs.tokens, strict=True):
        sequence = running[number]
        if len(sequence.tokens) < sequence.state.decode_until and token not in sequence.stop_tokens:
            sequence.tokens.append(token)
        else:
            left[number] = only_token(token)
    for number in left:
        index = outputs.sequences.index(number)
        del outputs.sequences[index]
        del outputs.tokens[index]
    scheduler.counts.generated_tokens += len(outputs.tokens)
    return left


def _commit_tokens(
    scheduler: SchedulerState, sequence: Sequence, sampled: abc.Sequence[Token], drafts: list[int], outputs: StepOutputs
) -> None:
    """Appends any step's tokens to a sequence, which they may end, and adds its output to `outputs`."""
    is_first = not sequence.answer_length
    if len(sampled) != 1 or sequence.state.drafts_in_flight:
        sampled = _keep_valid(scheduler, sequence, sampled, drafts)
    for token in sampled:
        sequence.append(token.id)
    scheduler.counts.generated_tokens += len(sampled)
    scheduler.suspects.discard(sequence)
    if is_first or sequence.finish or len(sampled) != 1 or sampled[0].logprob is not None:
        error = None if sampled else _NOT_FINITE
        outputs.others.append(EngineOutput(sequence.id, sampled, sequence.finish, sequence.cached_tokens or 0, error))
    else:
        outputs.sequences.append(sequence.id)
        outputs.tokens.append(sampled[0].id)


def _commit_prompt_work(scheduler: SchedulerState, step: SchedulerOutput, result: Results) -> None:
    """Lets go of the media embeddings that the chunks have used, and collects the prompts' scores."""
    for chunk in step.chunks:
        sequence = scheduler.running[chunk.sequence]
        if chunk.media:
            scheduler.encoder_cache.release(sequence, chunk.end)
        scores = sequence.report.scores
        if scores is not None and isinstance(chunk.output, Score):
            already_known = len(scores) - chunk.start
            scores += result[Scored(chunk.sequence)][already_known:]


def _commit_pooled(scheduler: SchedulerState, step: SchedulerOutput, result: Results) -> list[EngineOutput]:
    """Ends the sequences whose prompts have been pooled."""
    outputs = []
    for chunk in step.chunks:
        if not isinstance(chunk.output, Pool) or chunk.end < chunk.output.length:
            continue
        sequence = scheduler.running[chunk.sequence]
        if sequence.finish:
            continue
        vector = result[Scored(sequence.id)]
        sequence.finish = "stop" if vector else "error"
        scheduler.suspects.discard(sequence)
        error = None if vector else _NOT_FINITE
        outputs.append(EngineOutput(sequence.id, (), sequence.finish, sequence.cached_tokens or 0, error, vector))
    return outputs


def _keep_valid(
    scheduler: SchedulerState, sequence: Sequence, sampled: abc.Sequence[Token], drafts: list[int]
) -> abc.Sequence[Token]:
    """For a step that gave other than one token: returns those that count, and takes the sequence back to them.

    Later steps in flight were scheduled for exactly one, so they are stale. With no token, the sequence has failed.
    """
    state = sequence.state
    accepted = count_accepted(drafts, sampled)
    if drafts:
        sampled = sampled[: accepted + 1]
        scheduler.counts.accepted_guesses += accepted
    state.computed_tokens = len(sequence.tokens) + max(0, min(accepted, len(sampled) - 1))
    state.stale_steps = state.steps_in_flight
    state.has_sampled = False  # the sampler has counted tokens that did not stand
    state.drafts_in_flight = False
    state.leave_fast_path()
    if not sampled:
        sequence.finish = "error"
    sampled = sampled[: sequence.max_length - len(sequence.tokens)]
    for index, token in enumerate(sampled):
        if token.id in sequence.stop_tokens:
            sampled = sampled[: index + 1]
            break
    state.length = len(sequence.tokens) + len(sampled)
    return sampled
