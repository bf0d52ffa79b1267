"""The precisions in which a model is benchmarked, and which of them may be compared."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from polyrank.errors import ConfigError

MODEL_FILES = "*.json", "*.jinja", "*.safetensors", "merges.txt", "tokenizer.model"

UNSTATED = "unstated"
FLOATS = "bfloat16", "float16", "float32"
INT4 = "int4"  # Polyrank does not round to 4 bits as it loads, so this one needs a checkpoint of its own
AT_LOAD = "w8a8", "int8", "fp8"  # values of Polyrank's `--quantization`
Q8_0 = "q8_0"
WEIGHT_BITS = {"float32": 32, "bfloat16": 16, "float16": 16, Q8_0: 8, INT4: 4} | dict.fromkeys(AT_LOAD, 8)

_INT4_GROUP = 64
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # of the eight outputs that share a word


def are_equal(one: str, other: str) -> bool:
    """Says whether both are known to have weights of the same width."""
    return one in WEIGHT_BITS and WEIGHT_BITS[one] == WEIGHT_BITS.get(other)


def are_comparable(one: str, other: str) -> bool:
    """Quantised weights are compared only with others of the same width."""
    return are_equal(one, other) or {one, other} <= {*FLOATS, UNSTATED}


def stored_precision(model: Path) -> str:
    """Returns a checkpoint's method of quantisation, or else its type."""
    config = json.loads((model / "config.json").read_text())
    method = (config.get("quantization_config") or {}).get("quant_method")
    return str(method or config.get("dtype") or config.get("torch_dtype") or UNSTATED)


def _awq_words(codes: Tensor) -> Tensor:
    """Packs [outputs, columns] codes of 4 bits into [columns, outputs / 8] words."""
    nibbles: Tensor = codes.T.unflatten(1, (-1, 8))[..., _AWQ_ORDER].long()
    return (nibbles << torch.arange(0, 32, 4)).sum(2).to(torch.int32).contiguous()


def _as_awq(matrix: Tensor) -> dict[str, Tensor]:
    groups = matrix.float().unflatten(1, (-1, _INT4_GROUP))
    low = groups.amin(2).clamp(max=0)
    high = groups.amax(2).clamp(min=0)
    scales = ((high - low) / 15).clamp(min=1e-6).half()
    zeros = (-low / scales).round().clamp(0, 15)
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15)
    return {"qweight": _awq_words(codes.flatten(1)), "qzeros": _awq_words(zeros), "scales": scales.T.contiguous()}


def write_int4(model: Path, folder: Path) -> None:
    """Copies a text model, with its decoder's projections rounded to 4 bits in AWQ's layout, without calibration."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = {}
    for shard in model.glob("*.safetensors"):
        for name, tensor in load_file(shard).items():
            if not re.fullmatch(r"model\.layers\..*_proj\.weight", name):
                tensors[name] = tensor
            elif tensor.shape[1] % _INT4_GROUP or len(tensor) % 8:
                raise ConfigError(f"{name} does not divide into groups of {_INT4_GROUP} inputs and 8 outputs")
            else:
                tensors |= {name.removesuffix("weight") + role: part for role, part in _as_awq(tensor).items()}
    if not any(name.endswith(".qweight") for name in tensors):
        raise ConfigError(f"{INT4} needs a 16-bit text model whose layers are named as Llama's are")
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((model / "config.json").read_text())
    settings = {"quant_method": "awq", "bits": 4, "group_size": _INT4_GROUP, "version": "gemm", "zero_point": True}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}, indent=2))
