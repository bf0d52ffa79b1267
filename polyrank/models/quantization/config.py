"""Reads what config.json and --quantization say about quantised weights, and refuses what cannot be served."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt, ValidationError

from polyrank.errors import ConfigError, describe
from polyrank.kernels.interface import GROUP_ALIGN
from polyrank.models.rounding import ROUNDINGS

Codes = Literal["fp8", "int8", "int4"]  # the type of the quantised weights

W8A8 = "w8a8"  # it is applied as the layers are made, to a checkpoint of any kind

_ALIASES = {"awq_marlin": "awq"}
_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")
# Some tools write no `quant_method`. They are known by these keys of the settings, or by a file of their own.
_MODELOPT = "NVIDIA ModelOpt"
_TELLING_KEYS = {"load_in_8bit": "bitsandbytes", "quant_algo": _MODELOPT, "producer": _MODELOPT}
_SIDE_FILES = {"hf_quant_config.json": _MODELOPT, "quantize_config.json": "GPTQ", "quant_config.json": "early AutoAWQ"}
_OF_QUANTISED_WEIGHTS = ("_scale", "_scale_inv", ".scales", ".qweight", "._amax")


@dataclass(frozen=True)
class Scheme:
    """How one matrix is quantised.

    Each block of `rows` outputs and `columns` inputs has one scale. None means the whole dimension.
    """

    codes: Codes
    rows: int | None
    columns: int | None
    symmetric: bool = True


@dataclass(frozen=True)
class Quantisation:
    """How a model is quantised. Each matrix has one of the `schemes` or is not quantised; its tensors show which."""

    method: str
    schemes: tuple[Scheme, ...] = ()
    activations: bool = False  # whether the checkpoint asks for quantised activations too
    at_load: bool = False  # the checkpoint is not quantised, and `method` is one of ROUNDINGS


class _Unsupported(Exception):
    pass


class _Fp8(BaseModel):
    fmt: str = "e4m3"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None

    def read(self) -> tuple[list[Scheme], bool]:
        if self.fmt != "e4m3":
            raise _Unsupported(f"fmt {self.fmt}")
        return [Scheme("fp8", None, None), Scheme("fp8", *self.weight_block_size or (1, None))], True


class _Awq(BaseModel):
    bits: int = 4
    group_size: int = 128
    zero_point: bool = True
    version: str | None = None
    format: str = "gemm"
    backend: str | None = None
    desc_act: bool = False

    def read(self) -> tuple[list[Scheme], bool]:
        layout = "llm-awq" if self.backend == "llm-awq" else self.version or self.format
        if layout.lower() != "gemm":
            raise _Unsupported(f"version {layout}, not gemm")
        if self.bits != 4:
            raise _Unsupported(f"{self.bits} bits")
        if not self.zero_point or self.desc_act:
            raise _Unsupported("activation ordering (desc_act)" if self.desc_act else "zero_point false")
        columns = None if self.group_size == -1 else self.group_size
        return [Scheme("int4", rows=1, columns=columns, symmetric=False)], False


class _Rule(BaseModel):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | str | None = None
    actorder: str | bool | None = None

    def scheme(self, layout: str) -> Scheme:
        if layout not in _FORMATS:
            raise _Unsupported(f"format {layout}")
        if self.actorder not in (None, False, "weight", "static"):  # "weight" and "static" keep the columns in order
            raise _Unsupported(f"activation ordering (actorder {self.actorder}, g_idx)")
        kinds: dict[tuple[str, int], Codes] = {("float", 8): "fp8", ("int", 8): "int8"}
        kinds["int", 4] = "int4" if layout == "pack-quantized" else "int8"  # other formats use a byte for each weight
        codes = kinds.get((self.type, self.num_bits))
        if not codes:
            raise _Unsupported(f"{self.num_bits}-bit {self.type} weights")
        if not self.symmetric and codes != "int4":
            raise _Unsupported(f"asymmetric {self.num_bits}-bit weights in format {layout}")
        return Scheme(codes, *self._block(), self.symmetric)

    def _block(self) -> tuple[int | None, int | None]:
        match self.strategy or {None: "tensor", -1: "channel"}.get(self.group_size, "group"):
            case "tensor":
                return None, None
            case "channel":
                return 1, None
            case "group" if self.group_size:
                return 1, self.group_size
            case "block" if isinstance(self.block_structure, tuple):
                return self.block_structure
        raise _Unsupported(
            f"strategy {self.strategy} (group_size {self.group_size}, block_structure {self.block_structure})"
        )


class _Group(BaseModel):
    format: str | None = None
    weights: _Rule | None = None
    input_activations: Any = None
    output_activations: Any = None


class _CompressedTensors(BaseModel):
    format: str = "dense"
    config_groups: dict[str, _Group] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: Any = None

    def read(self) -> tuple[list[Scheme], bool]:
        if self.transform_config:
            raise _Unsupported("transforms (transform_config)")
        sparsity = (self.sparsity_config or {}).get("format", "dense")
        if sparsity != "dense":
            raise _Unsupported(f"sparsity ({sparsity})")
        groups = (self.config_groups or {}).values()
        schemes = [group.weights.scheme(group.format or self.format) for group in groups if group.weights]
        activations = any(group.input_activations or group.output_activations for group in groups)
        return schemes, activations


class _Mxfp4(BaseModel):
    """Only fused experts have it, and their tensors say all."""

    def read(self) -> tuple[list[Scheme], bool]:
        return [], False


_METHODS: dict[str, type[_Fp8 | _Awq | _CompressedTensors | _Mxfp4]] = {
    "awq": _Awq,
    "compressed-tensors": _CompressedTensors,
    "fbgemm_fp8": _Fp8,
    "fp8": _Fp8,
    "mxfp4": _Mxfp4,
}


def _unsupported(kind: str) -> str:
    return f"This kind of quantised checkpoint ({kind}) is not supported. Polyrank serves {', '.join(_METHODS)}"


def check_side_files(folder: Path, known_tensors: Callable[[], Collection[str] | None]) -> None:
    """Refuses a checkpoint that only a file beside config.json says is quantised, unless its tensors say otherwise."""
    for file, kind in _SIDE_FILES.items():
        if (folder / file).is_file():
            names = known_tensors()
            if names is None or any(name.endswith(_OF_QUANTISED_WEIGHTS) for name in names):
                raise ConfigError(_unsupported(f"{kind}, going by its {file}"))


def _published(settings: Any) -> Quantisation:
    if not isinstance(settings, dict):
        raise ConfigError("quantization_config in config.json is not an object")
    guess = next((kind for key, kind in _TELLING_KEYS.items() if key in settings), "no quant_method")
    method = str(settings.get("quant_method") or guess)
    if method not in _METHODS:
        raise ConfigError(_unsupported(method))
    try:
        schemes, activations = _METHODS[method].model_validate(settings).read()
        for columns in (scheme.columns for scheme in schemes if scheme.columns is not None):
            if columns <= 0 or columns % GROUP_ALIGN:
                raise _Unsupported(f"groups of {columns} inputs, which is no multiple of {GROUP_ALIGN}")
    except ValidationError as error:
        raise ConfigError(f"The checkpoint's quantization_config has a bad {describe(error)[0]}") from error
    except _Unsupported as error:
        raise ConfigError(f"This {method} checkpoint is not supported: it has {error}") from None
    return Quantisation(method, tuple(schemes), activations)


def quantisation_of(fields: Mapping[str, Any], flag: str | None) -> Quantisation | None:
    """Returns how the tensors are quantised, from the `fields` of config.json and the --quantization `flag`."""
    if flag == W8A8:
        flag = None
    known = sorted({W8A8, *ROUNDINGS, *_METHODS, *_ALIASES})
    if flag is not None and flag not in known:
        raise ConfigError(f"--quantization {flag} is not supported; use one of {', '.join(known)}")
    if isinstance(fields.get("quantization"), Mapping) and {"bits", "group_size"} <= fields["quantization"].keys():
        raise ConfigError(_unsupported("MLX"))
    places = [place for place in (fields, fields.get("text_config")) if isinstance(place, Mapping)]
    found = [place[key] for place in places for key in ("quantization_config", "compression_config") if place.get(key)]
    if not found:
        if flag and flag not in ROUNDINGS:
            raise ConfigError(
                f"--quantization is {flag}, but the checkpoint is not quantised. "
                f"Only {', '.join(ROUNDINGS)} and {W8A8} quantise at load"
            )
        return Quantisation(flag, at_load=True) if flag else None
    own = _published(found[0])
    if flag and _ALIASES.get(flag, flag) != own.method:
        raise ConfigError(f"--quantization is {flag}, but the checkpoint is quantised as {own.method}; omit the flag")
    return own
