"""Takes in the outcome of a step: its tokens, or its failure."""

from collections import abc

from polyrank.core.scheduler.output import EngineOutput, Pool, RunnerOutput, SchedulerOutput, Score, Scored, Token
from polyrank.core.scheduler.sequence import Sequence
from polyrank.core.scheduler.speculation import count_accepted
from polyrank.core.scheduler.state import SchedulerState

_NOT_FINITE = "The model's output is not finite for this request"
_new_tuple = tuple.__new__  # makes a named tuple in half the time of its constructor


def commit(scheduler: SchedulerState, step: SchedulerOutput, result: RunnerOutput) -> list[EngineOutput]:
    """Appends the sampled tokens, and frees the sequences that have ended. Steps must commit in order."""
    _commit_prompt_work(scheduler, step, result)
    running = scheduler.running
    suspects = scheduler.suspects
    outputs = _commit_pooled(scheduler, step, result)
    ended = []
    generated = 0
    for number in step.sequences:
        sequence = running[number]
        state = sequence.state
        sampled = result.get(number)
        state.steps_in_flight -= 1
        if state.stale_steps:
            state.stale_steps -= 1
        elif sampled is not None and not sequence.finish:
            state.samples_in_flight -= 1
            error = None
            if len(sampled) == 1 and not state.drafts_in_flight:
                sequence.append(sampled[0].id)
                generated += 1
            else:
                sampled = _keep_valid(scheduler, sequence, sampled, step.drafts.get(number, []))
                error = None if sampled else _NOT_FINITE
                for token in sampled:
                    sequence.append(token.id)
                generated += len(sampled)
            if suspects:
                suspects.discard(sequence)
            fields = number, sampled, sequence.finish, sequence.cached_tokens, error, ()
            outputs.append(_new_tuple(EngineOutput, fields))
        if sequence.finish and not state.steps_in_flight:
            ended.append(number)
    for number in sorted(ended):
        scheduler.free(running[number])
    scheduler.counts.generated_tokens += generated
    return outputs


def recover(scheduler: SchedulerState, failed: SchedulerOutput, error: str) -> list[EngineOutput]:
    """Starts over after a failed step. The steps after it are dropped, and nothing on the device is trusted any more.

    A sequence that failed alone gets the error. If there were several, each is tried again alone.
    """
    survivors = [sequence for sequence in scheduler.running.values() if not sequence.finish]
    involved = [sequence for sequence in survivors if sequence.id in failed.sequences]
    outputs = []
    if len(failed.sequences) > 1:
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


def _commit_prompt_work(scheduler: SchedulerState, step: SchedulerOutput, result: RunnerOutput) -> None:
    """Lets go of the media embeddings that the chunks have used, and collects the prompts' scores."""
    for chunk in step.chunks:
        sequence = scheduler.running[chunk.sequence]
        if chunk.media:
            scheduler.encoder_cache.release(sequence, chunk.end)
        scores = sequence.report.scores
        if scores is not None and isinstance(chunk.output, Score):
            already_known = len(scores) - chunk.start
            scores += result[Scored(chunk.sequence)][already_known:]


def _commit_pooled(scheduler: SchedulerState, step: SchedulerOutput, result: RunnerOutput) -> list[EngineOutput]:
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
    state.samples_in_flight = 0
    state.has_sampled = False  # the sampler has counted tokens that did not stand
    state.drafts_in_flight = False
    state.decode_until = 0
    state.allocated_until = 0
    if not sampled:
        sequence.finish = "error"
    sampled = sampled[: sequence.max_length - len(sequence.tokens)]
    for index, token in enumerate(sampled):
        if token.id in sequence.stop_tokens:
            return sampled[: index + 1]
    return sampled
