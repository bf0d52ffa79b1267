"""All that may follow the pooling on the device. It computes in float32."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from polyrank.errors import ConfigError
from polyrank.models.pooling.classifier import Classifier
from polyrank.models.pooling.settings import Module, PoolingSettings, activation
from polyrank.models.weight_files import open_shards
from polyrank.models.weights import Weights


class PoolingHeads:
    """The classifier, which every model has room for, and the checkpoint's sentence-transformers modules.

    `config` is the text model's. `fetch` gives the folder that has some files of the checkpoint.
    """

    def __init__(
        self,
        settings: PoolingSettings,
        config: Any,
        weights: Weights,
        width: int,
        labels: int | None,
        fetch: Callable[[Sequence[str]], Path],
    ) -> None:
        self.label_tokens = settings.label_tokens
        self.classifier = Classifier(config, weights, width, labels)
        self._truncate_dim = settings.truncate_dim
        self._modules: list[Callable[[Tensor], Tensor]] = []
        width *= len(settings.modes)
        for module in settings.modules:
            if module.kind == "Normalize":
                self._modules.append(partial(functional.normalize, dim=-1))
                continue
            name = f"{module.path}/model.safetensors"
            path = fetch([name]) / name
            if not path.is_file():
                raise ConfigError(f"The checkpoint has no {name}. Polyrank reads only safetensors weights")
            with Weights(open_shards([path]), weights.kernels, str) as own:
                self._modules.append(_Dense(module, own, width) if module.kind == "Dense" else _layer_norm(own, width))
                own.finish()
            width = module.config.get("out_features", width)

    def apply_modules(self, x: Tensor) -> Tensor:
        for module in self._modules:
            x = module(x)
        return x[:, : self._truncate_dim]


class _Dense:
    def __init__(self, module: Module, weights: Weights, inputs: int) -> None:
        config = module.config
        outputs = config["out_features"]
        self._activation = activation(config.get("activation_function", "torch.nn.Tanh"))
        self._weight = _take(weights, "linear.weight", outputs, inputs)
        self._bias = _take(weights, "linear.bias", outputs) if config.get("bias", True) else None
        self._adds_input = bool(config.get("use_residual"))
        self._projection = None
        if self._adds_input and inputs != outputs:
            self._projection = _take(weights, "residual.weight", outputs, inputs)

    def __call__(self, x: Tensor) -> Tensor:
        out = self._activation(functional.linear(x, self._weight, self._bias))
        if not self._adds_input:
            return out
        return out + (x if self._projection is None else functional.linear(x, self._projection))


def _layer_norm(weights: Weights, width: int) -> Callable[[Tensor], Tensor]:
    weight = _take(weights, "norm.weight", width)
    bias = _take(weights, "norm.bias", width)
    return partial(functional.layer_norm, normalized_shape=[width], weight=weight, bias=bias)


def _take(weights: Weights, name: str, *shape: int) -> Tensor:
    return weights.on_device(weights.take(name, *shape), torch.float32)
