"""Rotary position embeddings, as tables of cosines and sines by position."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from polyrank.errors import ConfigError
from polyrank.models.dialect import Dialect, head_size_of, layer_config

_SCALINGS = ("default", "linear", "dynamic", "yarn", "llama3", "longrope")
_SCALINGS_BY_LAYER_TYPE = ("default", "linear", "dynamic", "yarn", "llama3", "proportional")
LARGEST_TABLES = 64 << 20  # bytes. Gemma 4's would take 0.8 GB at its full length


@dataclass(frozen=True)
class Frequencies:
    """How one kind of layer rotates."""

    angles: Tensor  # [width]: each column's angle at position 1. The second half repeats the first
    gain: float

    def fill(self, out: Tensor, positions: Tensor) -> None:
        """Fills `out` with each position's cosines and then its sines."""
        torch.mul(positions[:, None], self.angles, out=out)
        cosines, sines = out.chunk(2, dim=1)
        cosines.cos_()
        sines.sin_()
        if self.gain != 1:
            out.mul_(self.gain)

    def table(self, length: int) -> Tensor:
        table = torch.empty(length, len(self.angles))
        self.fill(table, torch.arange(length))
        return table


@dataclass(frozen=True)
class Rope:
    """A model's RoPE tables.

    LongRoPE has two regimes: a sequence longer than `switch` rotates all its positions by other frequencies. Position p
    is row p of a table in the first regime, and row `switch + p` in the second.

    Plain RoPE has no tables if they would be too large. Each step then computes its own rows from `frequencies`.
    """

    frequencies: tuple[Frequencies, ...]  # several where kinds of layer rotate differently
    tables: tuple[Tensor, ...]  # for each of those: [rows, cosines and then sines]
    table_of_layer: tuple[int, ...]
    switch: int | None
    axes: Tensor | None  # M-RoPE: whether each column follows a token's time (0), row (1) or column (2)


def _by_layer_type(config: Any) -> dict[str | None, dict[str, Any]]:
    parameters = config.rope_parameters
    if kinds := [kind for kind in dict.fromkeys(getattr(config, "layer_types", None) or ()) if kind in parameters]:
        return {kind: parameters[kind] for kind in kinds}
    return {None: parameters}


def check_rope(config: Any) -> None:
    for layer_type, parameters in _by_layer_type(config).items():
        kind = parameters["rope_type"]
        if kind not in (_SCALINGS_BY_LAYER_TYPE if layer_type else _SCALINGS):
            raise ConfigError(f"RoPE scaling {kind!r} is not supported; these are: {', '.join(_SCALINGS)}")


def longest_sequence(config: Any) -> int:
    """Returns the longest sequence that the model's RoPE supports.

    Dynamic scaling does not extend it: beyond this length its frequencies change with every token, so no KV cache could
    be kept.
    """
    parameters = config.rope_parameters
    longest = config.max_position_embeddings
    # Adding YaRN to a config by hand, as Qwen advises, leaves max_position_embeddings as it was.
    if parameters.get("rope_type") == "yarn":
        return max(longest, int(parameters["original_max_position_embeddings"] * (parameters.get("factor") or 1)))
    return int(longest)


def build_rope(config: Any, dialect: Dialect, length: int, device: torch.device) -> Rope:
    kinds = list(_by_layer_type(config))
    switch = None
    if config.rope_parameters.get("rope_type") == "longrope":
        short = config.rope_parameters["original_max_position_embeddings"]
        switch = short if short < length else None
    frequencies = [_frequencies(config, kind, length) for kind in kinds]
    table_bytes = length * sum(of_kind.angles.nbytes for of_kind in frequencies)
    tables = []
    if table_bytes <= LARGEST_TABLES or switch or dialect.mrope_section:
        for kind in kinds:
            regimes = [_frequencies(config, kind, rows).table(rows) for rows in (switch, length) if rows]
            tables.append(torch.cat(regimes).to(device))
    of_layer = (0,) * config.num_hidden_layers if kinds == [None] else tuple(map(kinds.index, config.layer_types))
    axes = _axes(config, dialect, tables[0].shape[1] // 2).repeat(2).to(device) if dialect.mrope_section else None
    on_device = tuple(Frequencies(of_kind.angles.to(device), of_kind.gain) for of_kind in frequencies)
    return Rope(on_device, tuple(tables), of_layer, switch, axes)


def _axes(config: Any, dialect: Dialect, frequencies: int) -> Tensor:
    sections = torch.tensor(config.rope_parameters.get("mrope_section", dialect.mrope_section))
    if dialect.mrope_interleaved:  # the axes take turns, and time gets the frequencies that are left over
        numbers = torch.arange(frequencies)
        return torch.where(numbers // 3 < sections[numbers % 3], numbers % 3, 0)
    if sections.sum() != frequencies:
        raise ConfigError(f"mrope_section is {sections.tolist()}, but a head has {frequencies} frequencies")
    return torch.arange(3).repeat_interleave(sections)


def _frequencies(config: Any, layer_type: str | None, length: int) -> Frequencies:
    if layer_type:
        config = layer_config(config, config.layer_types.index(layer_type))
    parameters = _by_layer_type(config)[layer_type]
    if parameters["rope_type"] == "default":
        size = int(head_size_of(config) * parameters.get("partial_rotary_factor", 1.0))
        frequencies = 1.0 / parameters["rope_theta"] ** (torch.arange(0, size, 2).float() / size)
        gain = 1.0
    else:
        frequencies, gain = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config, seq_len=length, layer_type=layer_type)
    return Frequencies(frequencies.float().repeat(2), gain)
