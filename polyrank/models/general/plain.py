"""Plain transformers in float32 on the CPU, as the oracle for the check at start. It holds one matrix at a time."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from polyrank.lora.peft.base import Readers
from polyrank.models.general.experts import describe_experts, run_plainly
from polyrank.models.general.skeleton import Skeleton, take_over


def plain_logits(config: Any, readers: Readers, dtype: torch.dtype, tokens: Tensor) -> Tensor:
    """Returns [sequences, tokens, vocabulary], with eager attention, and the weights rounded to `dtype` first."""
    skeleton = Skeleton(config)
    unrounded = set(filter(skeleton.stays_in_float32, skeleton.other_tensors()))

    def read(name: str) -> Tensor:
        if name == f"{skeleton.head_path}.weight" and name not in readers:
            name = f"{skeleton.embedding_path}.weight"
        value = readers[name]()
        if not value.is_floating_point():
            return value
        return (value if name in unrounded else value.to(dtype)).float()

    def forward_with_weights(path: str, module: nn.Module, *inputs: Any) -> Any:
        placeholders = dict(module.named_parameters(recurse=False))
        module.load_state_dict({name: read(f"{path}.{name}") for name in placeholders}, strict=False, assign=True)
        output = type(module).forward(module, *inputs)
        module.load_state_dict(placeholders, strict=False, assign=True)
        return output

    skeleton.fill({name: read(name) for name in skeleton.other_tensors()})
    for path, module in skeleton.matrices().items():
        take_over(module, partial(forward_with_weights, path, module), torch.float32, torch.device("cpu"))
    for path, module in skeleton.experts.items():
        run = partial(run_plainly, describe_experts(path, module), module, readers, dtype)
        take_over(module, run, torch.float32, torch.device("cpu"))
    with torch.no_grad():
        logits: Tensor = skeleton.model(input_ids=tokens, use_cache=False).logits
    return logits
