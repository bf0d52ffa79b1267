"""Takes the head for sequence classification that PEFT saves whole, with the adapter's own number of labels."""

from torch import Tensor

from polyrank.errors import AdapterError
from polyrank.lora.layout import Layout
from polyrank.lora.peft.base import BaseTensors
from polyrank.lora.peft.saved import Saved, SavedModule
from polyrank.lora.peft.settings import Settings
from polyrank.lora.targets import CLASSIFIER


def read_classifier(saved: Saved, settings: Settings, layout: Layout, base: BaseTensors) -> dict[str, Tensor]:
    """Returns the head's parameters that the adapter has. The base model must have the other layers."""
    names = [name for name, part in layout.parameters.items() if part == CLASSIFIER]
    layers = list(dict.fromkeys(name.rpartition(".")[0] for name in names))
    own_layers = [layer for layer in layers if "weight" in saved.modules.get(layer, ())]
    if settings.task_type == "CAUSAL_LM" or not (own_layers or settings.task_type == "SEQ_CLS"):
        return {}
    for layer in layers:
        if layer not in own_layers and base.get(f"{layer}.weight") is None:
            raise AdapterError(
                f"It is a classifier, but neither it nor the base model has weights for {layer}. Train it with "
                f"{layer.partition('.')[0]!r} in modules_to_save"
            )
    if own_layers and layers[-1] not in own_layers:
        raise AdapterError(f"The adapter replaces {own_layers[0]} whole, which it may do only along with {layers[-1]}")
    parameters: dict[str, Tensor] = {}
    for layer in own_layers:
        tensors = _take_layer(
            saved.modules[layer],
            width=layout.tables["embedding"].outputs,
            is_last=layer == layers[-1],
            has_bias=f"{layer}.bias" in names,
        )
        parameters |= {f"{layer}.{role}": tensor for role, tensor in tensors.items()}
    return parameters


def _take_layer(module: SavedModule, width: int, is_last: bool, has_bias: bool) -> dict[str, Tensor]:
    if module.path.endswith("norm"):
        weight = module.take("weight", width)
    else:
        weight = module.take("weight", None if is_last else width, width)
    if not len(weight):
        raise AdapterError(f"{module.path} has no labels")
    if "lora_A" in module:
        raise AdapterError(f"{module.path} is saved whole and has a LoRA too. Leave it out of target_modules")
    if "original_module.bias" in module:  # PEFT saves it beside the copy that replaces it
        module.take("original_module.bias", None)
    return {"weight": weight, "bias": module.take("bias", len(weight))} if has_bias else {"weight": weight}
