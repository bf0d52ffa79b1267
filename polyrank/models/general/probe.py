"""Finds out how a model attends and what it does to its logits, by running it once with stand-in layers.

It needs no weights, so a model that cannot be served is refused before they download.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from polyrank.kernels.interface import Heads
from polyrank.models.expert_weights import ExpertsSpec
from polyrank.models.general.experts import WatchedRouter, describe_experts
from polyrank.models.general.skeleton import (
    Skeleton,
    Unsupported,
    attending_with,
    attention_forward,
    is_experts,
    linear_shape,
    take_over,
)

_PROBE = "polyrank_probe"
_TOKENS = 5
_HUGE_LOGIT = 1e9
_KNOWN_TENSORS = ("s_aux", "position_ids", "cache_position")  # among the keywords that attention gets
_NO_ATTENTION = "a model with no layer that goes through transformers' attention interface"
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class AttentionCall:
    heads: Heads
    window: int | None
    path: str  # of the module


@dataclass(frozen=True)
class Behaviour:
    attention: list[AttentionCall]  # in the order of a forward pass
    logit_scale: float
    logit_soft_cap: float
    experts: dict[ExpertsSpec, int]  # each layer's, and how many of them a token takes


def _mask_with_its_rule(*, mask_function: Callable[..., Tensor], **_: Any) -> Tensor:
    """Stands for a mask. The layers hand it on to attention, which asks its rule about any two positions."""
    mask: Any = torch.zeros(1, 1, _TOKENS, _TOKENS)
    mask.rule = mask_function
    result: Tensor = mask
    return result


transformers.AttentionInterface.register(_PROBE, attention_forward)
transformers.AttentionMaskInterface.register(_PROBE, _mask_with_its_rule)


def probe(skeleton: Skeleton, length: int) -> Behaviour:
    """Returns the behaviour of the model for sequences of up to `length` tokens. The skeleton is used up."""
    head_outputs = _stand_in_logits(skeleton.head.out_features)
    for path, linear in skeleton.linears.items():
        take_over(linear, partial(_stand_in_linear, path, linear_shape(linear)[0]), torch.float32, _CPU)
    width = skeleton.embedding.embedding_dim
    take_over(skeleton.embedding, lambda ids, *_, **__: torch.ones(*ids.shape, width), torch.float32, _CPU)
    take_over(skeleton.head, lambda _: head_outputs.clone(), torch.float32, _CPU)
    others = skeleton.other_tensors().items()
    skeleton.fill({name: torch.ones((), dtype=value.dtype).expand(value.shape) for name, value in others})
    experts = _stand_in_for_experts(skeleton)
    calls: list[AttentionCall] = []
    paths = {module: path for path, module in skeleton.model.named_modules()}

    def attend(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> Any:
        calls.append(
            AttentionCall(
                _heads(query, key, value, options), _window(module, attention_mask, options, length), paths[module]
            )
        )
        return torch.zeros_like(query).transpose(1, 2).contiguous()

    skeleton.use_attention(_PROBE)
    positions = torch.arange(_TOKENS)[None]
    with attending_with(attend), torch.no_grad():
        logits = skeleton.model(input_ids=torch.ones_like(positions), position_ids=positions, use_cache=False).logits
    if not calls:
        raise Unsupported(_NO_ATTENTION)
    if len({(call.heads.keys, call.heads.size) for call in calls}) > 1:
        raise Unsupported("layers whose keys differ in size")
    return Behaviour(calls, *_fit_logits(head_outputs, logits), experts)


def embedding_scale(embedding: nn.Embedding, dtype: torch.dtype) -> float:
    """What the module itself multiplies its rows by, rounded as it rounds that."""
    one_row = copy.deepcopy(embedding)
    one_row.padding_idx = None
    one_row.weight = nn.Parameter(torch.ones(1, embedding.embedding_dim, dtype=dtype), requires_grad=False)
    return float(one_row(torch.zeros(1, 1, dtype=torch.int64)).flatten()[0])


def check_modules(config: Any) -> None:
    """Refuses kinds of layer that are not served."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), attn_implementation="eager", trust_remote_code=False
        )
    for path, module in model.named_modules():
        if hasattr(module, "A_log") and hasattr(module, "D"):
            raise Unsupported(f"a recurrent or convolutional layer: Mamba or Mamba-2 ({path})")
        if isinstance(module, (nn.Conv1d, nn.RNNBase)):
            raise Unsupported(f"a recurrent or convolutional layer ({path})")
        if path.endswith(".kv_b_proj"):
            raise Unsupported(f"latent attention ({path})")
        if path.endswith(".indexer"):
            raise Unsupported(f"sparse attention ({path})")
        if path.endswith(".experts") and not is_experts(module):
            raise Unsupported(f"a mixture of experts that bypasses transformers' experts interface ({path})")
    if "linear_attention" in (getattr(config, "layer_types", None) or ()):
        raise Unsupported("a recurrent or convolutional layer (linear_attention in layer_types)")
    if not model._can_set_attn_implementation():
        raise Unsupported(_NO_ATTENTION)


def _stand_in_for_experts(skeleton: Skeleton) -> dict[ExpertsSpec, int]:
    """Returns a dictionary that the forward pass fills in."""
    choices = {}

    def run_experts(spec: ExpertsSpec, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if x.shape != (_TOKENS, spec.hidden) or top_k_index.shape != top_k_weights.shape:
            raise Unsupported(f"experts that are not applied to each token once ({spec.path})")
        choices[spec] = top_k_index.shape[1]
        return torch.zeros_like(x)

    def check_product(path: str, weight: Tensor, x: Tensor, matrix: Tensor, logits: Tensor) -> Tensor:
        is_unchanged = torch.equal(matrix, weight) or torch.equal(matrix, weight.T)
        if not is_unchanged or logits.numel() != _TOKENS * len(weight):  # a LoRA's product could not be added to it
            raise Unsupported(f"a router that does not multiply each token by its weight ({path})")
        return logits

    for path, module in skeleton.experts.items():
        take_over(module, partial(run_experts, describe_experts(path, module)), torch.float32, _CPU)
    for path, module in skeleton.routers.items():
        weight = torch.linspace(-2, 3, module.weight.numel()).view(module.weight.shape)
        module.weight = nn.Parameter(weight, requires_grad=False)
        module.forward = WatchedRouter(path, module, partial(check_product, path, weight))
    return choices


def _stand_in_linear(path: str, outputs: int, x: Tensor) -> Tensor:
    if x.shape[:-1].numel() != _TOKENS:  # its rows could not be told which adapter is theirs
        raise Unsupported(f"a linear layer that is not applied to each token once ({path})")
    return x.new_zeros(*x.shape[:-1], outputs)


def _heads(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Heads:
    if options.get("s_aux") is not None and options["s_aux"].shape != query.shape[1:2]:
        raise Unsupported("attention sinks other than one for each head")
    if options.get("position_bias") is not None:
        raise Unsupported("a bias on its attention scores")
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in _KNOWN_TENSORS:  # its effect may show only on long prompts
            raise Unsupported(f"attention that takes {name}")
    if key.shape != value.shape:
        raise Unsupported("values of another size than its keys")
    if (len(query), query.shape[2], key.shape[2]) != (1, _TOKENS, _TOKENS):
        raise Unsupported("attention over something other than its tokens")
    return Heads(queries=query.shape[1], keys=key.shape[1], size=query.shape[3])


def _window(module: nn.Module, mask: Any, options: dict[str, Any], length: int) -> int | None:
    """A layer's sliding window. It is read from the mask, since that is what eager attention obeys."""
    if mask is None:
        if not options.get("is_causal", getattr(module, "is_causal", True)):
            raise Unsupported("bidirectional attention")
        return options.get("sliding_window")
    if not hasattr(mask, "rule"):
        raise Unsupported("an attention mask or bias of its own")
    queries = torch.tensor([0, 1, length // 3, length // 2, length - 2, length - 1])[:, None]
    keys = torch.arange(length)[None]
    zero = torch.zeros((), dtype=torch.int64)
    visible = mask.rule(zero, zero, queries, keys).expand(len(queries), length)
    if (visible & (keys > queries)).any():
        raise Unsupported("bidirectional attention")
    window = int(visible[-1].sum())
    if not torch.equal(visible, (keys <= queries) & (queries - keys < window)):
        raise Unsupported("an attention mask that is neither causal nor a sliding window")
    return window if window < length else None


def _stand_in_logits(vocabulary: int) -> Tensor:
    """A row of ones, a row of huge values, and rows that run through all usual values."""
    logits = torch.linspace(-60, 60, vocabulary).repeat(1, _TOKENS, 1)
    logits[0, 0] = 1
    logits[0, 1] = _HUGE_LOGIT
    return logits


def _fit_logits(head_outputs: Tensor, logits: Tensor) -> tuple[float, float]:
    """The scale and the soft cap (or 0) that turn the head's outputs into the model's logits."""
    if logits.shape != head_outputs.shape:
        raise Unsupported("logits of another shape than its LM head's outputs")
    at_one = float(logits[0, 0, 0])
    at_huge = float(logits[0, 1, 0])
    if 0 < at_one < at_huge < at_one * _HUGE_LOGIT / 2:
        soft_cap = at_huge
        scale = round(soft_cap * math.atanh(at_one / soft_cap), 6)
        fitted = soft_cap * torch.tanh(head_outputs * scale / soft_cap)
    else:
        soft_cap = 0.0
        scale = at_one
        fitted = head_outputs * scale
    if scale <= 0 or not torch.allclose(logits.float(), fitted, rtol=1e-4, atol=1e-4):
        raise Unsupported("a step after its LM head that is neither a scale nor a soft cap")
    return scale, soft_cap
