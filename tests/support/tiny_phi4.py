"""Phi-4-multimodal, in transformers' native format and as Microsoft publishes it."""

import copy
import json
import re
import shutil
import types

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.oracle import MediaOracle
from tests.support.tiny_media import TOWER, tensors_of, write_shards

DECODER_LINEARS = r"model\.layers\.\d+\.(self_attn\.(qkv|o)_proj|mlp\.(gate_up|down)_proj)"
PUBLISHED_TEMPLATE = (
    "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content + '<|end|>' }}{% endfor %}<|assistant|>"
)
NATIVE_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<|' + p.type + '|>' }}{% endfor %}{% endif %}"
    "<|end|>{% endfor %}<|assistant|>"
)
PROCESSOR = {
    "auto_map": {"AutoProcessor": "processing_phi4mm.Phi4MMProcessor"},
    "image_processor_type": "Phi4MMImageProcessor",
    "processor_class": "Phi4MMProcessor",
    "feature_extractor_type": "Phi4MMAudioFeatureExtractor",
    "audio_compression_rate": 8,
    "audio_downsample_rate": 1,
    "audio_feat_stride": 1,
    "dynamic_hd": 36,
}
# Native name, published name.
NAMES = [
    (r"(img_projection)_up", r"\1.0"),
    (r"(img_projection)_down", r"\1.2"),
    ("global_img_feature_extensor", "glb_GN"),
    ("sub_img_feature_extensor", "sub_GN"),
    (r"up_proj_for_(speech|vision)\w*", r"audio_projection.\1.0"),
    (r"down_proj_for_(speech|vision)\w*", r"audio_projection.\1.2"),
    (r"(feed_forward_(in|out))\.gate_up_proj", r"\1.net.0.linear"),
    (r"(feed_forward_(in|out))\.down_proj", r"\1.net.2"),
    (r"(encoders\.\d+\.self_attn)\.([qkv])_proj", r"\1.linear_\2"),
    (r"(encoders\.\d+\.self_attn)\.o_proj", r"\1.linear_out"),
]


def published_path(path):
    for native, published in NAMES:
        path = re.sub(native, published, path)
    return path


def published_name(name):
    return re.sub(rf"({DECODER_LINEARS})\.weight", r"\1.base_layer.weight", published_path(name))


def published_config(decoder, width, heads, inner, blocks, distance, ranks):
    """The other arguments are the audio encoder's."""
    audio = {"attention_dim": width, "attention_heads": heads, "linear_units": inner, "num_blocks": blocks}
    audio |= {"ext_pw_out_channel": width, "depthwise_seperable_out_channel": width, "depthwise_multiplier": 1}
    audio |= {"nemo_conv_settings": {"conv_channels": width}, "input_layer": "nemo_conv", "input_size": 80}
    audio |= {"relative_attention_bias_args": {"t5_bias_max_distance": distance, "type": "t5"}, "causal": True}
    audio |= {"time_reduction": 8, "kernel_size": 3, "chunk_size": -1, "left_chunk": 18, "dropout_rate": 0.0}
    loras = {f"{name}_lora": {"r": r, "lora_alpha": 2 * r, "dp": 0.0, "layer": "layers.*"} for name, r in ranks.items()}
    return copy.deepcopy(decoder) | loras | {
        "model_type": "phi4mm",
        "architectures": ["Phi4MMForCausalLM"],
        "auto_map": {"AutoConfig": "configuration_phi4mm.Phi4MMConfig"},
        "_attn_implementation": "flash_attention_2",
        "audio_processor": {"name": "cascades", "config": audio},
        "embd_layer": {"audio_embd_layer": {"downsample_rate": 1}, "image_embd_layer": {"crop_size": 448}},
    }  # fmt: skip


def decoder_config(shape, frequencies):
    factors = {"short_factor": [1.0] * frequencies, "long_factor": [1.0 + index for index in range(frequencies)]}
    return shape | {
        "tie_word_embeddings": True,
        "max_position_embeddings": 131072,
        "original_max_position_embeddings": 4096,
        "partial_rotary_factor": 0.75,
        "rope_theta": 10000.0,
        "rope_scaling": {"type": "longrope", **factors},
        "sliding_window": 262144,
    }


def write_small_files(folder, config):
    """All but the weights. Its tokenizer claims to be GPT-2's, and it names remote code that is not there."""
    text = tiny.tokenizer("<|endoftext10|>", "<|endoftext11|>", "<|user|>", "<|assistant|>", "<|end|>")
    text.save_pretrained(folder)
    settings = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|im_end|>", "chat_template": PUBLISHED_TEMPLATE}
    for name, fields in ("config", config), ("tokenizer_config", settings), ("preprocessor_config", PROCESSOR):
        (folder / f"{name}.json").write_text(json.dumps(fields))
    (folder / "processor_config.json").write_text(json.dumps({"auto_map": PROCESSOR["auto_map"]}))


def _native(folder):
    roles = {"image_token": "<|image|>", "audio_token": "<|audio|>"}
    text = tiny.tokenizer(*roles.values(), "<|user|>", "<|assistant|>", "<|end|>", extra_special_tokens=roles)
    images, audio = transformers.Phi4MultimodalImageProcessor(), transformers.Phi4MultimodalFeatureExtractor()
    text.chat_template = NATIVE_TEMPLATE
    transformers.Phi4MultimodalProcessor(images, audio, text).save_pretrained(folder)
    widths = ["hidden_size", "ext_pw_out_channel", "depthwise_separable_out_channel", "nemo_conv_channels"]
    sizes = {"num_attention_heads": 2, "intermediate_size": 40, "num_blocks": 2, "bias_max_distance": 9}
    config = transformers.Phi4MultimodalConfig(
        **decoder_config(tiny.SHAPE, 6),
        vision_config={**TOWER, "image_token_id": 258},
        audio_config={**dict.fromkeys(widths, 16), **sizes, "audio_token_id": 259},
    )
    model = transformers.Phi4MultimodalForCausalLM(config)
    statistics = model.model.embed_tokens_extend.audio_embed.encoder.encoder_embedding
    statistics.global_mean, statistics.global_invstd = torch.linspace(12, 18, 80), torch.linspace(0.2, 0.4, 80)
    return tiny.save(model, folder, [258, 259])


def _one_clip_at_a_time(encoder, frames, mask):
    clips = frames if mask is None else [clip[real] for clip, real in zip(frames, mask, strict=True)]
    encoded = [type(encoder).forward(encoder, clip[None], None)[0] for clip in clips]
    return torch.nn.utils.rnn.pad_sequence(encoded, batch_first=True)


class Phi4Oracle(MediaOracle):
    """`source` is the published layout and `native` the other. The built-in LoRAs are `vision` and `speech`.

    transformers' model is mended in two places: its vision tower is causal, and it attends to the padding of clips.
    """

    def __init__(self, folder):
        self.native = _native(folder / "native")
        super().__init__(self.native, folder)
        self.processor.chat_template = NATIVE_TEMPLATE  # this class of processor drops it
        media = self.model.model.embed_tokens_extend
        for layer in media.image_embed.img_processor.encoder.layers:
            layer.self_attn.is_causal = False
        encoder = media.audio_embed.encoder
        encoder.forward = types.MethodType(_one_clip_at_a_time, encoder)  # a copy of the model rebinds a method
        self.source = str(self._publish(folder / "published", {"vision": 256, "speech": 320}))

    def _publish(self, folder, ranks):
        tensors = {published_name(name): each for name, each in tensors_of(self.native).items()}
        for name, rank in ranks.items():
            adapter = self.make_adapter(name, r=rank, target_modules=DECODER_LINEARS)
            bare = {
                key.removeprefix("base_model.model."): each
                for key, each in load_file(adapter / "adapter_model.safetensors").items()
            }
            tensors |= {key.replace(".weight", f".{name}.weight"): each for key, each in bare.items()}
            beside = shutil.copytree(adapter, self.native / f"{name}-lora")
            save_file(bare, beside / "adapter_model.safetensors")  # as transformers' converter writes them
        folder.mkdir()
        config = published_config(decoder_config(tiny.SHAPE, 6), 16, 2, 40, 2, 9, ranks)
        write_small_files(folder, config | {"vision_config": TOWER})
        write_shards(folder, tensors)
        return folder
