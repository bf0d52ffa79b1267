"""A family composes its layers from blocks, and a kernel works before any back end has tuned it."""

from functools import partial

import torch

from polyrank.kernels.base import Kernels
from polyrank.kernels.cpu import CpuKernels
from polyrank.layers.block import Block, Sublayer
from polyrank.layers.workspace import Buffer
from polyrank.models.dialect import Dialect
from polyrank.models.families import FAMILIES
from polyrank.models.family import Family
from tests.support import tiny
from tests.support.engines import greedy, random_prompt, together
from tests.support.oracle import Oracle


class SquaredReluMlp(Block):
    """A block whose activation has no kernel."""

    def __init__(self, loader):
        width = loader.config.intermediate_size
        own = loader.placement.inner(width)
        self.up = loader.column_parallel(["mlp.up_proj"], [width], [own])
        self.down = loader.row_parallel("mlp.down_proj", width, own)
        self.inner = Buffer("inner", len(own), self.up.kernels.activation_dtype)

    def buffers(self):
        return [self.inner]

    def linears(self):
        return [self.up, self.down]

    def __call__(self, out, x, batch, work, cache):
        inner = work[self.inner]
        self.up(inner, x, batch.adapters)
        self.up.kernels.graph_break(partial(square_relu, inner))
        self.down(out, inner, batch.adapters)


def square_relu(x):
    torch.relu_(x).square_()


class Arcee(Family):
    def check(self, config):
        """The usual check would refuse its activation."""

    def dialect(self, text_config):
        return Dialect()

    def layer(self, loader):
        return [
            Sublayer(loader.norm("input_layernorm"), loader.attention()),
            Sublayer(loader.norm("post_attention_layernorm"), SquaredReluMlp(loader)),
        ]


def check_captured(engine, oracle):
    adapters = ["A", None]
    for result, name in zip(
        together(engine, [greedy(random_prompt(30), name) for name in adapters]), adapters, strict=True
    ):
        oracle.check(result, name)
    assert engine.stats().graph_replays >= 7


def test_a_family_with_a_block_of_its_own(start, tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "arcee", f"{__name__}:Arcee")
    oracle = Oracle(tiny.text_model(tmp_path / "model", "arcee"), tmp_path)
    oracle.make_adapter("A")
    check_captured(start(oracle, model_impl="native"), oracle)


def test_default_kernels_run_in_their_place_between_tuned_ones(start, lm, monkeypatch):
    for name in "gather", "add_norm", "gate", "lora", "adapted_linear":
        monkeypatch.setattr(CpuKernels, name, getattr(Kernels, name))
    check_captured(start(lm, ["A"], device="cpu"), lm)
