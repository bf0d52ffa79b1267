"""Rotary position embeddings, as a table of cosines and sines by position."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from polyrank.errors import ConfigError

_SCALINGS = ("default", "linear", "dynamic", "yarn", "llama3", "longrope")


@dataclass(frozen=True)
class Rope:
    """LongRoPE has two regimes: a sequence longer than `switch` rotates all its positions by other frequencies.

    Position p is row p of the table in the first regime, and row `switch + p` in the second.
    """

    table: Tensor  # [rows, cosines and then sines]
    switch: int | None


def check_rope(config: Any) -> None:
    if (kind := config.rope_parameters["rope_type"]) not in _SCALINGS:
        raise ConfigError(f"RoPE scaling {kind!r} is not supported; these are: {', '.join(_SCALINGS)}")


def longest_sequence(config: Any) -> int:
    """Dynamic scaling stops here too: beyond, its frequencies change with every token, and no KV could be kept."""
    parameters, longest = config.rope_parameters, config.max_position_embeddings
    if parameters["rope_type"] == "yarn":  # switched on by hand, as Qwen advises, it leaves the length as it was
        return max(longest, int(parameters["original_max_position_embeddings"] * (parameters.get("factor") or 1)))
    return int(longest)


def build_rope(config: Any, head_size: int, length: int, device: torch.device) -> Rope:
    switch = None
    if config.rope_parameters["rope_type"] == "longrope":
        short = config.rope_parameters["original_max_position_embeddings"]
        switch = short if short < length else None
    table = torch.cat([_rotations(config, head_size, each) for each in (switch, length) if each])
    return Rope(table.to(device), switch)


def _rotations(config: Any, head_size: int, length: int) -> Tensor:
    parameters = config.rope_parameters
    if parameters["rope_type"] == "default":
        size = int(head_size * parameters.get("partial_rotary_factor", 1.0))
        frequencies, gain = 1.0 / parameters["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1.0
    else:
        frequencies, gain = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config, seq_len=length)
    angles = torch.outer(torch.arange(length).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * gain
