"""Gathers the tensors of each quantised matrix in a checkpoint into one `Quantised`, named MODULE.weight."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from polyrank.errors import ConfigError
from polyrank.kernels.interface import Quantised, ceil_div
from polyrank.lora.peft.base import Readers
from polyrank.models.quantization.config import Codes, Scheme

Stored = Mapping[str, Callable[[], Tensor | Quantised]]

SHAPE = "weight_shape"  # the one tensor whose values decide a shape
_AWQ = ("qweight", "qzeros", "scales")
_OTHERS = ("weight", "weight_packed", "weight_scale", "weight_scale_inv", "weight_zero_point", SHAPE)
_MARKS = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv")
_OF_ACTIVATIONS = (
    *(f".{of}_{what}" for of in ("input", "output", "q", "k", "v") for what in ("scale", "zero_point")),
    *(f".{of}_scale" for of in ("activation", "kv", "prob")),
    ".input_scale_ub",
)
_BYTE_CODES: dict[torch.dtype, Codes] = {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}


def dequantised(value: Tensor | Quantised) -> Tensor:
    return value.dequantised() if isinstance(value, Quantised) else value


def gathered(readers: Readers, schemes: Sequence[Scheme]) -> Stored:
    """Returns readers with each quantised matrix's tensors merged into one. Nothing is read yet.

    The scales of activations and of the KV cache are left out.
    """
    left = {name: read for name, read in readers.items() if not name.endswith(_OF_ACTIVATIONS)}
    matrices = {}
    for module in {module for module, _, role in (name.rpartition(".") for name in left) if role in _MARKS}:
        roles = _AWQ if f"{module}.qweight" in left else _OTHERS
        own = {role: left.pop(f"{module}.{role}") for role in roles if f"{module}.{role}" in left}
        matrices[f"{module}.weight"] = _Matrix(module, own, schemes).read
    return {**{name: partial(_unscaled, name, read) for name, read in left.items()}, **matrices}


def _unscaled(name: str, read: Callable[[], Tensor]) -> Tensor:
    tensor = read()
    if tensor.itemsize == 1 and name.endswith(".weight"):
        raise ConfigError(f"{name} is {tensor.dtype}, but the checkpoint has no scales for it")
    return tensor


def _nibbles(words: Tensor) -> Tensor:
    """Unpacks each int32 of a row into eight 4-bit values, the lowest first."""
    pairs = words.flatten().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], dim=1).view(len(words), -1)


def _awq_nibbles(words: Tensor) -> Tensor:
    """Unpacks AWQ's [n, outputs / 8] to [outputs, n]. A word holds its even outputs, then its odd ones."""
    return _nibbles(words).view(len(words), -1, 2, 4).permute(1, 3, 2, 0).flatten(0, 2).contiguous()


class _Matrix:
    def __init__(self, module: str, readers: Readers, schemes: Sequence[Scheme]) -> None:
        self._module = module
        self._readers = readers
        self._schemes = schemes

    def read(self) -> Quantised:
        if "qweight" in self._readers:
            codes = _awq_nibbles(self._words("qweight"))
            zeros = _awq_nibbles(self._words("qzeros"))
            return self._fitted("int4", codes, self._tensor("scales").transpose(0, -1), zeros)
        scales = self._tensor("weight_scale_inv" if "weight_scale_inv" in self._readers else "weight_scale")
        kind, codes = self._packed() if "weight_packed" in self._readers else self._bytes()
        if "weight_zero_point" not in self._readers:
            return self._fitted(kind, codes, scales, None)
        points = self._tensor("weight_zero_point")
        if kind != "int4":
            if not points.is_meta and points.float().any():
                raise ConfigError(f"{self._module} has 8-bit weights with zero points, which are not supported")
            return self._fitted(kind, codes, scales, None)
        if points.dtype == torch.int32:  # packed along the outputs
            return self._fitted(kind, codes, scales, _nibbles(self._words("weight_zero_point").T).T[: len(codes)])
        return self._fitted(kind, codes, scales, (points + 8).to(torch.uint8))

    def _tensor(self, role: str) -> Tensor:
        if role not in self._readers:
            raise ConfigError(f"The checkpoint has no tensor {self._module}.{role}")
        return self._readers[role]()

    def _words(self, role: str) -> Tensor:
        words = self._tensor(role)
        if words.dtype != torch.int32 or words.ndim != 2:
            raise ConfigError(f"{self._module}.{role} is not a matrix of int32")
        return words

    def _bytes(self) -> tuple[Codes, Tensor]:
        codes = self._tensor("weight")
        if codes.dtype not in _BYTE_CODES or codes.ndim != 2:
            raise ConfigError(f"{self._module}.weight has scales, but is not a matrix of int8 or float8_e4m3fn")
        return _BYTE_CODES[codes.dtype], codes

    def _packed(self) -> tuple[Codes, Tensor]:
        """Unpacks compressed-tensors' weights, which are packed along the inputs after adding half their range."""
        words = self._words("weight_packed")
        inputs = int(self._tensor(SHAPE).flatten()[-1])
        if words.shape[1] == ceil_div(inputs, 8):
            return "int4", _nibbles(words)[:, :inputs].contiguous()
        if words.shape[1] == ceil_div(inputs, 4):
            return "int8", (words.view(torch.uint8)[:, :inputs] ^ 128).view(torch.int8)
        raise ConfigError(f"{self._module}.weight_packed holds neither 4 nor 8 bits for each of its {inputs} inputs")

    def _fitted(self, kind: Codes, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Quantised:
        """Builds the matrix with the one scheme that its tensors fit, so the config's lists of modules are not read."""
        outputs, inputs = codes.shape
        shape = (*scales.shape, 1, 1)[: max(2, scales.ndim)]
        schemes = [
            scheme for scheme in self._schemes if scheme.codes == kind and (scheme.symmetric or zeros is not None)
        ]
        blocks = {(min(scheme.rows or outputs, outputs), min(scheme.columns or inputs, inputs)) for scheme in schemes}
        blocks = {block for block in blocks if shape == (ceil_div(outputs, block[0]), ceil_div(inputs, block[1]))}
        if (
            len(blocks) != 1
            or not scales.is_floating_point()
            or (zeros is not None and zeros.numel() != scales.numel())
        ):
            raise ConfigError(
                f"{self._module} does not fit exactly one scheme of quantization_config: it has {kind} codes of shape "
                f"{outputs, inputs}, {scales.dtype} scales of shape {tuple(scales.shape)} and "
                + ("no zero points" if zeros is None else f"zero points of shape {tuple(zeros.shape)}")
            )
        ((rows, group),) = blocks

        def by_output(values: Tensor) -> Tensor:
            return values.reshape(shape).repeat_interleave(rows, dim=0)[:outputs].contiguous()

        if kind == "int4" and zeros is None:
            zeros = torch.full_like(scales, 8, dtype=torch.uint8)
        return Quantised(codes, by_output(scales.float()), None if zeros is None else by_output(zeros), group)
