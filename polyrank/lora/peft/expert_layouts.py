"""Unpacks the tensors of PEFT's `target_parameters`, each of which holds one factor for all of a layer's experts.

Their keys name only the experts' module, so their widths say which projection they are for. Two things differ between
trainers. B's columns are rank-major (column j is expert j mod E's) or grouped by expert, with the same shape. And the
product B A is each expert's update or its transpose, which shows in the shapes unless the matrix is square.
"""

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from polyrank.errors import AdapterError
from polyrank.lora.layout import Layout
from polyrank.lora.peft.saved import WRAPPED, Saved, SavedModule
from polyrank.lora.peft.settings import Settings
from polyrank.lora.targets import Target

RANK_MAJOR = "rank_major"
_GROUPED = "grouped_by_expert"
_TRANSPOSED = "_transposed"
_PARAMETERS = ("gate_up_proj", "down_proj")
_UNSLOTH_RECORD = "unsloth_fused_expert_lora"
_FIRST_UPRIGHT_PEFT = (0, 19)  # earlier releases take every parameter for [experts, inputs, outputs]


def unpack_parameters(saved: Saved, settings: Settings, layout: Layout) -> set[str]:
    """Files each such pair under its parameter's path, as A [experts, rank, inputs] and B [experts, outputs, rank].

    Returns the layouts in which the two-dimensional ones were read.
    """
    flat = []
    for name, module in list(saved.modules.items()):
        parent = name.replace(WRAPPED, "")
        if parent not in layout.expert_modules or not ("lora_A" in module or "lora_B" in module):
            continue
        targets = [layout.targets[layout.numbers[f"{parent}.{parameter}"]] for parameter in _PARAMETERS]
        if module.shape("lora_A")[2:]:
            _unpack_stacked(saved, module, targets)
        else:
            flat.append((module, *_target_and_orientations(module, targets)))
    if not flat:
        return set()

    # A file has one orientation, and of a layer's two parameters at most one is square.
    orientations = set.intersection(*(fitting for _, _, fitting in flat))
    if not orientations:
        raise AdapterError("Some of the adapter's tensors for experts are transposed, and others are not")
    layout_names = set()
    for module, target, _ in flat:
        layout_name = _decide(settings, target, orientations, module.shape("lora_A")[0] // target.experts)
        _file(saved, module, target, *_unflattened(module, target.experts, layout_name))
        layout_names.add(layout_name)
    return layout_names


def _file(saved: Saved, module: SavedModule, target: Target, a: Tensor, b: Tensor) -> None:
    if target.module in saved.modules:
        raise AdapterError(f"The adapter holds {target.module} under two names")
    own = saved.modules[target.module] = SavedModule(f"{module.path}.{target.module.rpartition('.')[2]}")
    own.tensors = {"lora_A": (f"{own.path}.lora_A", a), "lora_B": (f"{own.path}.lora_B", b)}


def _fits_nothing(module: SavedModule, targets: Sequence[Target]) -> AdapterError:
    sizes = " and ".join(f"{target.outputs} x {target.inputs}" for target in targets)
    return AdapterError(
        f"{module.path} has an A of shape {module.shape('lora_A')} and a B of shape {module.shape('lora_B')}, which "
        f"do not fit {targets[0].experts} experts with matrices of {sizes}. Was it trained on another base model?"
    )


def _unpack_stacked(saved: Saved, module: SavedModule, targets: Sequence[Target]) -> None:
    """Megatron-Bridge keeps the experts' dimension: first in A, and last in B, where PEFT has it before flattening."""
    a_shape = module.shape("lora_A")
    b_shape = module.shape("lora_B")
    for target in targets:
        if a_shape[2:] == (target.inputs,) and len(b_shape) == 3 and b_shape[:2] == (target.outputs, a_shape[1]):
            a = module.take("lora_A", *a_shape)
            b = module.take("lora_B", *b_shape)
            return _file(saved, module, target, a, b.permute(2, 0, 1))
    raise _fits_nothing(module, targets)


def _target_and_orientations(module: SavedModule, targets: Sequence[Target]) -> tuple[Target, set[bool]]:
    """Returns the one projection that the shapes fit, and the values of "is transposed" with which they do."""
    a_shape = module.shape("lora_A")
    b_shape = module.shape("lora_B")
    if len(a_shape) == len(b_shape) == 2 and a_shape[0] == b_shape[1] and a_shape[0] % targets[0].experts == 0:
        for target in targets:
            widths = {False: (target.inputs, target.outputs), True: (target.outputs, target.inputs)}
            fitting = {transposed for transposed, pair in widths.items() if pair == (a_shape[1], b_shape[0])}
            if fitting:
                return target, fitting
    raise _fits_nothing(module, targets)


def _unflattened(module: SavedModule, experts: int, layout_name: str) -> tuple[Tensor, Tensor]:
    a = module.take("lora_A", None, None)
    b = module.take("lora_B", None, None)
    rank = len(a) // experts
    a = a.unflatten(0, (experts, rank))
    if layout_name.startswith(_GROUPED):
        b = b.unflatten(1, (experts, rank)).permute(1, 0, 2)
    else:
        b = b.unflatten(1, (rank, experts)).permute(2, 0, 1)
    return (b.mT, a.mT) if layout_name.endswith(_TRANSPOSED) else (a, b)


def _names(orders: Sequence[str], orientations: set[bool]) -> list[str]:
    return [order + (_TRANSPOSED if transposed else "") for order in orders for transposed in sorted(orientations)]


def _decide(settings: Settings, target: Target, orientations: set[bool], rank: int) -> str:
    """Returns the one `expert_layout` that the shapes and the settings leave, or refuses the adapter."""
    recorded = _recorded_order(settings, target)
    orders = [recorded] if recorded else [RANK_MAJOR, _GROUPED]
    if settings.expert_layout:
        possible = _names(orders, orientations)
        if settings.expert_layout not in possible:
            raise AdapterError(
                f"expert_layout is {settings.expert_layout}, but the adapter's shapes and adapter_config.json allow "
                f"only {' or '.join(possible)}",
                "expert_layout",
            )
        return settings.expert_layout

    doubts = []
    version = _peft_release(settings)
    if len(orientations) > 1 and version:
        orientations = {version < _FIRST_UPRIGHT_PEFT and not target.transposed}
    elif len(orientations) > 1:
        doubts.append("its matrices are square and it has no peft_version, and PEFT before 0.19 wrote them transposed")
    if recorded or rank == 1:  # at rank 1 the two orders are the same
        orders = orders[:1]
    elif (settings.auto_mapping or {}).get("unsloth_fixed"):
        doubts.append("Unsloth saved it without lora_B_layout, and Unsloth before 2026.9.6 grouped B by expert")
    elif True in orientations and not version:
        doubts.append("it has no peft_version, and Megatron-Bridge wrote transposed tensors with B grouped by expert")
    else:
        orders = [RANK_MAJOR]
    possible = _names(orders, orientations)
    if len(possible) > 1:
        raise AdapterError(
            f"The adapter's tensors for experts can be read in more than one way: {'; '.join(doubts)}. Set "
            f"expert_layout to {' or '.join(possible)}, at registration or in adapter_config.json",
            "expert_layout",
        )
    return possible[0]


def _peft_release(settings: Settings) -> tuple[int, ...] | None:
    """PEFT has recorded its version since 0.18."""
    match = re.match(r"([0-9]{1,4})\.([0-9]{1,4})", str(settings.peft_version))
    return tuple(map(int, match.groups())) if match else None


def _section(record: Any, name: str) -> Any:
    if not isinstance(record, dict):
        raise AdapterError(f"{_UNSLOTH_RECORD} in adapter_config.json is malformed")
    return record.get(name) or {}


def _recorded_order(settings: Settings, target: Target) -> str | None:
    """Returns the order of B's columns that Unsloth recorded: for this parameter, or else for all."""
    record = settings.unsloth_fused_expert_lora or _section(settings.auto_mapping or {}, _UNSLOTH_RECORD)
    if _section(record, "lora_A_layout") not in ({}, _GROUPED):
        raise AdapterError(f"{_UNSLOTH_RECORD} has a lora_A_layout other than {_GROUPED}")
    own = _section(_section(record, "parameters"), target.module.rpartition(".")[2])
    order = _section(own, "lora_B_layout") or _section(record, "lora_B_layout") or settings.lora_b_layout
    if order not in (None, RANK_MAJOR, _GROUPED):
        raise AdapterError(f"lora_B_layout is {str(order)[:40]!r}, which is neither {RANK_MAJOR} nor {_GROUPED}")
    return order
