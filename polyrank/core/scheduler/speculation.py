"""Speculative decoding: adds draft tokens to a step, and later decides which of them stand.

A draft token is a chunk of its own, behind the token before it, so it needs no kernel or graph of its own. Every
position is sampled with the random number that it would have had anyway, so speculation changes no answer.
"""

from collections import abc

from polyrank.core.scheduler.ngram_proposer import NgramProposer, SpeculativeConfig
from polyrank.core.scheduler.output import LAST_SAMPLED, Chunk, Token
from polyrank.core.scheduler.sequence import Sequence
from polyrank.core.scheduler.state import SchedulerState
from polyrank.core.scheduler.step_builder import StepBuilder


def add_draft_tokens(scheduler: SchedulerState, builder: StepBuilder, config: SpeculativeConfig) -> None:
    """Shares the batch slots and tokens that the step has left evenly between its decoding sequences."""
    spare_rows = min(builder.token_budget, scheduler.limits.sequences - len(scheduler.running))
    decodes = [chunk for chunk in builder.step.chunks if _can_draft_after(chunk)]
    for index, chunk in enumerate(decodes):
        sequence = scheduler.running[chunk.sequence]
        if sequence.constraint:
            continue
        sequences_left = len(decodes) - index
        even_share = -(-spare_rows // sequences_left)
        drafts = _propose(scheduler, sequence, config, even_share)
        if drafts and _allocate(scheduler, sequence, len(drafts)):
            _add_chunks(builder, sequence, chunk, drafts)
            spare_rows -= len(drafts)
            sequence.state.charge(len(drafts))
            scheduler.counts.guessed_tokens += len(drafts)


def count_accepted(drafts: list[int], sampled: abc.Sequence[Token]) -> int:
    """How many of the draft tokens, from the first on, equal what was sampled in their place."""
    accepted = 0
    for draft, token in zip(drafts, sampled, strict=False):
        if draft != token.id:
            break
        accepted += 1
    return accepted


def _can_draft_after(chunk: Chunk) -> bool:
    sample = chunk.sample
    return sample is not None and sample.index > 0 and chunk.tokens[0] != LAST_SAMPLED


def _propose(scheduler: SchedulerState, sequence: Sequence, config: SpeculativeConfig, most: int) -> list[int]:
    state = sequence.state
    length = len(sequence.tokens)
    most = min(most, sequence.max_length - length - 1)
    rope_switch = scheduler.limits.rope_switch
    if rope_switch and length <= rope_switch:
        most = min(most, rope_switch - length)
    if not most:
        return []
    state.proposer = state.proposer or NgramProposer(config)
    return state.proposer.propose(sequence.tokens, most)


def _allocate(scheduler: SchedulerState, sequence: Sequence, draft_count: int) -> bool:
    """Draft tokens get only pages that nobody else needs."""
    kv = scheduler.kv
    table = sequence.state.block_table
    computed = sequence.state.computed_tokens
    missing = kv.pages_to_grow(table, computed + draft_count, computed)
    if missing and not kv.pool.spares_others(table.owner, missing + kv.columns * len(scheduler.running)):
        return False
    kv.grow(table, computed + draft_count, computed)
    return True


def _add_chunks(builder: StepBuilder, sequence: Sequence, last: Chunk, drafts: list[int]) -> None:
    sequence.state.drafts_in_flight = True
    builder.step.drafts[sequence.id] = drafts
    pages = sequence.state.block_table.pages[:]
    template = last._replace(pages=pages, rope_offset=sequence.rope_offset_at(last.end), media=())
    for index, draft in enumerate(drafts):
        sample = builder.sample_for(sequence, drafts[: index + 1])
        builder.step.chunks.append(template._replace(start=last.end + index, tokens=[draft], output=sample))
