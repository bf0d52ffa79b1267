"""Tiny random checkpoints that put towers on the decoders of `tiny_families`, with the hub's tensor names."""

import torch

from tests.support import tiny_media
from tests.support.tiny_families import DELTA_NET, EXPERTS, SHARED, sharpen
from tests.support.tiny_media import tensors_of, write_shards


def qwen3_vl_moe(folder):
    """As in the published files, a layer's experts are two tensors of [experts, inputs, outputs]."""
    tensors = tensors_of(sharpen(tiny_media.qwen3_vl(folder, "Qwen3VLMoe", **EXPERTS)))
    for name, tensor in tensors.items():
        inputs = {"gate_up_proj": 64, "down_proj": 24}.get(name.partition(".experts.")[2])
        if inputs and tensor.shape[1] != inputs:
            tensors[name] = tensor.mT.contiguous()
    assert tensors["model.language_model.layers.0.mlp.experts.gate_up_proj"].shape == (6, 64, 48)
    write_shards(folder, tensors)
    return folder


def qwen3_5(folder, name="Qwen3_5", **settings):
    rope = tiny_media.QWEN3_ROPE | {"mrope_section": [4, 2, 2], "partial_rotary_factor": 0.5}
    text = DELTA_NET | {"rope_parameters": rope, **settings}
    tensors = tensors_of(sharpen(tiny_media.qwen(folder, name, tiny_media.QWEN3_TOWER, text, patch=16)))
    write_shards(folder, tensors | {"mtp.fc.weight": torch.ones(64, 128)})
    return folder


def qwen3_5_moe(folder):
    return qwen3_5(folder, "Qwen3_5Moe", **SHARED)
