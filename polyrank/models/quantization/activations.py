"""Switches a loaded model's FP8 layers to FP8 activations."""

import logging

from polyrank.errors import ConfigError
from polyrank.kernels.fp8 import can_take_fp8_activations
from polyrank.models.model import Model

logger = logging.getLogger(__name__)


def use_fp8_activations(model: Model) -> None:
    linears = model.linears()
    able = [linear for linear in linears if can_take_fp8_activations(linear.weight)]
    if not able:
        raise ConfigError(
            "--fp8-activations needs FP8 weights with a scale for each tensor or output, as --quantization fp8 makes, "
            "in layers whose sizes are multiples of 16. This model has none"
        )
    for linear in able:
        linear.weight = model.kernels.with_fp8_activations(linear.weight)
    logger.info("%d of the decoder's %d linear layers take FP8 activations", len(able), len(linears))
