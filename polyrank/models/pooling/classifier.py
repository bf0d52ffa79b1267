"""transformers' heads for sequence classification. An adapter may bring any of their layers whole."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from polyrank.kernels.interface import LoraRows
from polyrank.layers.linear import Linear
from polyrank.lora.targets import CLASSIFIER, HEAD
from polyrank.models.pooling.architectures import ROBERTAS
from polyrank.models.weights import Weights


class _Layer(NamedTuple):
    module: str
    bias: bool = True
    activation: Callable[[Tensor], Tensor] | None = None
    norm_eps: float | None = None  # if set, it is a LayerNorm and not a linear layer

    @property
    def parameters(self) -> list[str]:
        return [f"{self.module}.weight", f"{self.module}.bias"][: 1 + self.bias]


def classifier_mode(config: Any) -> str:
    """How the classifier of this text model pools."""
    if config.model_type == "modernbert":
        return str(config.classifier_pooling)
    return "lasttoken" if _layers(config)[-1].module == "score" else "cls"


def _layers(config: Any) -> list[_Layer]:
    """All but the last are as wide as the model. The last gives a logit for each label."""
    if config.model_type == "bert":
        return [_Layer("pooler.dense", activation=torch.tanh), _Layer("classifier")]
    if config.model_type in ROBERTAS:
        return [_Layer("classifier.dense", activation=torch.tanh), _Layer("classifier.out_proj")]
    if config.model_type == "distilbert":
        return [_Layer("pre_classifier", activation=torch.relu), _Layer("classifier")]
    if config.model_type == "modernbert":
        from transformers.activations import ACT2FN  # here, since it is slow to import and only this type needs it

        return [
            _Layer("head.dense", config.classifier_bias, ACT2FN[config.classifier_activation]),
            _Layer("head.norm", config.norm_bias, norm_eps=config.norm_eps),
            _Layer("classifier"),
        ]
    return [_Layer("score", bias=False)]


class Classifier:
    """Holds those of the head's layers that the checkpoint has. It has the last one only if it has `labels`."""

    def __init__(self, config: Any, weights: Weights, width: int, labels: int | None) -> None:
        self._layers = _layers(config)
        self._dtype = weights.kernels.activation_dtype
        self._norm_parameters: dict[str, Tensor] = {}
        self.linears: dict[str, Linear] = {}
        for layer in self._layers:
            weights.parameters |= dict.fromkeys(layer.parameters, CLASSIFIER)
            outputs = labels if layer is self._layers[-1] else width
            if not outputs or not (labels or f"{layer.module}.weight" in weights):
                continue
            if layer.norm_eps is None:
                self.linears[layer.module] = weights.linear([layer.module], [outputs], width, HEAD)
            else:
                for name in layer.parameters:
                    self._norm_parameters[name] = weights.on_device(weights.take(name, width), torch.float32)
        if config.model_type in ROBERTAS and "pooler.dense.weight" in weights:
            weights.linear(["pooler.dense"], [width], width, HEAD)  # no output depends on it, but adapters target it

    def __call__(self, x: Tensor, own: Mapping[str, Tensor], adapters: LoraRows | None) -> Tensor:
        """From pooled states to logits, in float32. `own` are the parameters that these rows' adapters bring."""
        parameters = {**self._norm_parameters, **own}
        for layer in self._layers:
            tensors = [parameters[name].float() for name in layer.parameters if name in parameters]
            if layer.norm_eps is not None:
                weight, bias = [*tensors, None, None][:2]
                x = functional.layer_norm(x, x.shape[-1:], weight, bias, layer.norm_eps)
            elif tensors:
                x = functional.linear(x, *tensors)
            else:
                x = self._apply_base(self.linears[layer.module], x, adapters)
            if layer.activation:
                x = layer.activation(x)
        return x

    def _apply_base(self, linear: Linear, x: Tensor, adapters: LoraRows | None) -> Tensor:
        out = x.new_empty(len(x), linear.weight.outputs, dtype=self._dtype)
        linear(out, x.to(self._dtype).contiguous(), adapters)
        return out.float()
