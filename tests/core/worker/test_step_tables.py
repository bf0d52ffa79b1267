"""What the host lays out for a step: the block tables on the device, and the choice and the padding of a graph."""

import random
from array import array
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import LlamaConfig

from polyrank.bench.synthetic_model import RandomWeights, SyntheticModel, random_model
from polyrank.core.scheduler.output import SchedulerOutput
from polyrank.core.worker.block_tables import BlockTables
from polyrank.core.worker.forward_pass import MOST_LONG_RUNS
from polyrank.core.worker.staging import StagingBuffer
from polyrank.kernels.reference import ReferenceKernels

CPU = torch.device("cpu")


def test_block_tables_follow_any_change_and_upload_only_that():
    generator = random.Random(0)
    columns = 3
    tables = BlockTables(CPU, batch_slots=4, columns=columns, max_length=16 * 7)
    held = {}
    for _ in range(50):
        changed = {}
        for slot in generator.sample(range(4), generator.randint(0, 3)):
            changed[slot] = array("i", generator.choices(range(3), k=columns * generator.randint(1, 7)))
        before = tables.pages.clone()
        staging = StagingBuffer()
        tables.stage(staging, changed)
        staging.send(CPU)
        tables.update(staging)
        assert (len(staging["pages"]) if "pages" in staging else 0) == (tables.pages != before).sum()
        held |= changed
        for slot, pages in held.items():
            entries = len(pages) // columns
            assert tables.pages.narrow(1, slot * tables.entries, entries).T.flatten().tolist() == list(pages)
            last_slots = tables.slots(np.array([slot]), np.array([16 * entries - 1]))
            assert last_slots.ravel().tolist() == [16 * page + 15 for page in pages[-columns:]]


class Bucketed(ReferenceKernels):
    """Pads mixed steps as the Triton back end does."""

    token_buckets = 48, 96

    def lora_tile_rows(self, longest_run):
        return 4

    def attention_tile_rows(self, heads):
        return 4


@pytest.fixture
def models():
    """The same model with graphs and without."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = random_model(LlamaConfig(vocab_size=64, **sizes), RandomWeights(Bucketed(CPU, torch.float32)), 128)
    graphed, eager = (SyntheticModel(model, 20, 128, 128, [2] * 20, eager=eager) for eager in (False, True))
    return SimpleNamespace(graphed=graphed, eager=eager)


def logits(synthetic, step):
    synthetic.runner.launch(step)()
    return synthetic.runner.forward.logits[: len(step.chunks)]


@pytest.mark.parametrize(
    ("lengths", "is_graph"),
    [
        ([5] * MOST_LONG_RUNS + [1] * 4, True),  # the most tiles: each prompt's last has one row
        ([2] * MOST_LONG_RUNS + [1] * 4, True),
        ([2] * (MOST_LONG_RUNS + 1), False),
        ([77] + [1] * 19, True),
        ([78] + [1] * 19, False),
    ],
)
def test_a_mixed_graph_holds_any_step_within_its_limits(models, lengths, is_graph):
    """Every sequence has another adapter."""
    step = models.eager.uneven_step([(slot, 2 * slot, length) for slot, length in enumerate(lengths)])
    torch.testing.assert_close(logits(models.graphed, step), logits(models.eager, step))
    assert models.graphed.runner.graphs.replays == is_graph


def test_block_tables_are_right_after_a_step_that_failed_before_its_upload(models):
    step = models.eager.step([0, 1], start=40, tokens=3)
    with pytest.raises(AttributeError):
        models.graphed.runner.launch(SchedulerOutput(loads=[None], chunks=step.chunks))
    models.graphed.runner.reset()
    torch.testing.assert_close(logits(models.graphed, step), logits(models.eager, step))
