"""Writers of quantised checkpoints. Each takes a model and a folder, and gives the tensors dequantised."""

import json
from types import SimpleNamespace

import torch
import transformers
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from polyrank.models.rounding import ROUNDINGS, rounded


def _save(folder, settings, tensors):
    save_file(
        {name: each.detach().contiguous().clone() for name, each in tensors.items()}, folder / "model.safetensors"
    )
    if settings:
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))


def _calibrate(layer):
    """The range of each block of weights. Every other scale gets a value that would show if it were used."""
    for name, parameter in layer.named_parameters(recurse=False):
        if name.endswith(("_scale", "_zero_point")):
            parameter.data = torch.full_like(parameter, 3 if name.endswith("_scale") else 0)
    if rule := layer.quantization_scheme.weights:
        outputs, inputs = layer.weight.shape
        block = rule.block_structure or (outputs if rule.strategy == "tensor" else 1, rule.group_size or inputs)
        high, low = (torch.max_pool2d(sign * layer.weight[None], block, ceil_mode=True)[0] for sign in (1, -1))
        for name, value in zip(("weight_scale", "weight_zero_point"), calculate_qparams(-low, high, rule), strict=True):
            if hasattr(layer, name):
                getattr(layer, name).data = value.view_as(getattr(layer, name))


def compressed(*groups, ignore=("lm_head",), **settings):
    """Written and read back by compressed-tensors."""

    def write(model, folder):
        schemes = {f"group_{index}": {"targets": ["Linear"], **each} for index, each in enumerate(groups)}
        config = quantization.QuantizationConfig(config_groups=schemes, ignore=list(ignore), **settings)
        plain = set(model.state_dict())
        quantization.apply_quantization_config(model, config, show_progress=False)
        for layer in (each for each in model.modules() if hasattr(each, "quantization_scheme")):
            _calibrate(layer)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        _save(folder, None, model.state_dict())
        compressor.update_config(folder)
        compressor.decompress_model(model)
        return {name: each for name, each in model.state_dict().items() if name in plain}

    return write


def _by_layer(settings, convert, spared=("lm_head",)):
    """`convert` gives a matrix's tensors by their roles, and the matrix that they stand for."""

    def write(model, folder):
        stored, plain = model.state_dict(), model.state_dict()
        for path, layer in model.named_modules():
            if isinstance(layer, torch.nn.Linear) and not any(each in path for each in spared):
                own, plain[f"{path}.weight"] = convert(stored.pop(f"{path}.weight"))
                stored |= {f"{path}.{role}": each for role, each in own.items()}
        _save(folder, settings, stored)
        return plain

    return write


def fp8_blocks(block):
    """Written and read back by transformers."""
    config = transformers.FineGrainedFP8Config(weight_block_size=block)
    quantiser = SimpleNamespace(quantization_config=config)

    def convert(matrix):
        own = Fp8Quantize(quantiser).convert({"weight": matrix})
        return own, Fp8Dequantize(quantiser).convert(own)["weight"]

    return _by_layer(json.loads(config.to_json_string(use_diff=False)), convert)


def fp8_whole(method, dimensions, **more):
    """A `weight_scale` for the largest value over these dimensions."""

    def convert(matrix):
        scale = matrix.abs().amax(dimensions, keepdim=len(dimensions) == 1) / 448
        codes = (matrix / scale).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": scale, **more}, codes.float() * scale

    return _by_layer({"quant_method": method, "activation_scheme": "static"}, convert)


def awq(group, spared=()):
    """Written here, and read back by compressed-tensors' reader of AutoAWQ's layout."""

    def pack(codes):
        words = codes.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].long() << torch.arange(0, 32, 4)
        return words.sum(2).to(torch.int32)

    def convert(matrix):
        groups = matrix.unflatten(1, (-1, group))
        scales = ((groups.amax(2) - groups.amin(2)) / 15).half()
        zeros = (-groups.amin(2) / scales).round().clamp(0, 15)
        codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15).flatten(1)
        own = {"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales.T}
        unpacked = AutoAWQConverter.unpack_awq(own["qweight"], own["qzeros"], 4)
        codes, zeros = (each & 15 for each in AutoAWQConverter.reverse_awq_order(*unpacked, 4))
        return own, ((codes.unflatten(0, (-1, group)) - zeros[:, None]) * scales.T.float()[:, None]).flatten(0, 1).T

    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}
    return _by_layer(settings | {"modules_to_not_convert": list(spared)}, convert, ("lm_head", *spared))


def at_load(method, spared=()):
    """The checkpoint stays as it is."""

    def convert(matrix):
        return {"weight": matrix}, rounded(matrix, *ROUNDINGS[method]).dequantised()

    return _by_layer(None, convert, ("lm_head", *spared))
