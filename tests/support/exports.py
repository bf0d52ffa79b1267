"""Writes an adapter that PEFT saved the way that other trainers would have exported the same weights."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
UNSLOTH = {"auto_mapping": {"base_model_class": "Model", "parent_library": "transformers", "unsloth_fixed": True}}
ALL_LINEAR = {"target_modules": "all-linear", "target_parameters": None, "peft_version": None}
SPELLED = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
NUMBERED = {"gate": "w1", "up": "w3", "down": "w2"}


def write(folder, tensors, config):
    folder.mkdir(parents=True)
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps(config))
    return folder


def read(folder):
    return load_file(folder / WEIGHTS), json.loads((folder / CONFIG).read_text())


def export(source, folder, form, **settings):
    """`form` takes (the module's key, "gate_up" or "down", each expert's A, each expert's B), and gives tensors.

    The source has both of the experts' parameters, at one rank.
    """
    tensors, config = read(source)
    exported = {}
    for key in [key for key in tensors if re.search(r"experts(\.base_layer)?\.lora_A", key)]:
        a, b = tensors.pop(key), tensors.pop(key.replace("lora_A", "lora_B"))
        experts = len(a) // config["r"]
        module = key.partition(".experts")[0] + ".experts"
        which = "gate_up" if "base_layer" in key else "down"
        exported |= form(module, which, list(a.chunk(experts)), [b[:, expert::experts] for expert in range(experts)])
    return write(folder, tensors | exported, config | settings)


def pair(path, a, b):
    return {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}


def flat(grouped=False, transposed=False, inner="gate_up"):
    def form(module, which, a, b):
        if transposed:
            a, b = [each.T for each in b], [each.T for each in a]
        columns = torch.cat(b, dim=1) if grouped else torch.stack(b, dim=2).flatten(1)
        return pair(module + ".base_layer" * (which == inner), torch.cat(a), columns)

    return form


def halves(which, b, interleaved):
    """Each expert's B for gate and for up, or for down."""
    if which == "down":
        return {"down": b}
    if interleaved:
        return {"gate": [each[0::2] for each in b], "up": [each[1::2] for each in b]}
    return {"gate": [each.chunk(2)[0] for each in b], "up": [each.chunk(2)[1] for each in b]}


def by_expert(names=SPELLED, interleaved=False):
    def form(module, which, a, b):
        tensors = {}
        for part, own in halves(which, b, interleaved).items():
            for expert in range(len(a)):
                tensors |= pair(f"{module}.{expert}.{names[part]}", a[expert], own[expert])
        return tensors

    return form


def in_lists(module, which, a, b):
    """Unsloth's 4-bit gpt-oss."""
    pairs = [pair(f"{module}.{which}_projs.{expert}", a[expert], b[expert]) for expert in range(len(a))]
    return {key: tensor for each in pairs for key, tensor in each.items()}


def stacked(module, which, a, b):
    return pair(f"{module}.{which}_proj", torch.stack(a), torch.stack(b))


def stacked_under_wrappers(module, which, a, b):
    return pair(module + ".base_layer" * (which == "gate_up"), torch.stack(a), torch.stack(b, dim=2))


def outer_shared(module, which, a, b):
    """Still PEFT's layout, but with the first expert's outer factors for all."""
    return flat()(module, which, *(([a[0]] * len(a), b) if which == "gate_up" else (a, [b[0]] * len(b))))


def tinker(interleaved=False):
    """For an adapter whose outer factors are shared."""

    def form(module, which, a, b):
        tensors = {}
        for part, own in halves(which, b, interleaved).items():
            factors = (a, own[:1]) if part == "down" else (a[:1], own)
            tensors |= pair(f"{module}.{NUMBERED[part]}", *map(torch.stack, factors))
        return tensors

    return form


def shared_outer(module, which, a, b):
    """Megatron-Bridge has the shared factor once, and the other under each expert's name."""
    role = "lora_A" if which == "gate_up" else "lora_B"
    tensors = {}
    for key, tensor in by_expert()(module, which, a, b).items():
        tensors |= {re.sub(r"experts\.\d+", "experts", key): tensor[None]} if role in key else {key: tensor}
    return tensors


def renamed(source, folder, *replacements, **settings):
    tensors, config = read(source)
    for pattern, replacement in replacements:
        tensors = {re.sub(pattern, replacement, key): tensor for key, tensor in tensors.items()}
    return write(folder, tensors, config | settings)
