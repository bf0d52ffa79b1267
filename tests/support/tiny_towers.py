"""Tiny random checkpoints that put towers on the decoders of `tiny_families`, with the hub's tensor names."""

import torch
import transformers

from tests.support import tiny, tiny_families, tiny_media
from tests.support.tiny_families import DELTA_NET, EXPERTS, SHARED, sharpen
from tests.support.tiny_media import TOWER, tensors_of, write_shards

MISTRAL_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[INST]{% for p in m.content %}"
    "{{ '[IMG]' if p.type == 'image' else p.text }}{% endfor %}[/INST]{% endfor %}"
)
GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn>{{ m.role + '\\n' }}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<|' + p.type + '|>' }}{% endfor %}<turn|>{% endfor %}<|turn>model"
)
GEMMA_TOKENS = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
GEMMA_TOKENS |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
GEMMA_TOWER = TOWER | {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 420}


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


def mistral3(folder, decoder="ministral3"):
    """As in Mistral Small's files, the config ties the embeddings though there is a head of its own."""
    text = tiny.tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]", "<s>", bos_token="<s>")
    settings = tiny_families.FAMILIES["ministral3"][1] if decoder == "ministral3" else {"sliding_window": None}
    config = transformers.Mistral3Config(
        text_config={"model_type": decoder, **tiny.SHAPE, **settings},
        vision_config={"model_type": "pixtral", **TOWER, "head_dim": 16, "image_size": 140, "patch_size": 14},
        image_token_index=258,
        tie_word_embeddings=False,
    )
    images = transformers.PixtralImageProcessor(size={"longest_edge": 140}, patch_size=14)
    transformers.PixtralProcessor(images, text, 14, 2, MISTRAL_TEMPLATE).save_pretrained(folder)
    tiny.save(transformers.Mistral3ForConditionalGeneration(config), folder, [258])
    config.tie_word_embeddings = True
    config.save_pretrained(folder)
    prefixes = {name.split(".")[0] for name in tensors_of(folder)}
    assert prefixes == {"language_model", "vision_tower", "multi_modal_projector"}
    return folder


def _gemma4(folder, name, decoder, bidirectional, vision, audio):
    """An image may have 140 tokens and a frame 70, far more than the sliding window. A video gives three frames."""
    specials = *GEMMA_TOKENS.values(), "<|video|>", "<|turn>", "<turn|>", "<bos>"
    text = tiny.tokenizer(*specials, bos_token="<bos>", pad_token="<|im_start|>", extra_special_tokens=GEMMA_TOKENS)
    placeholders = {f"{kind}_token_id": text.vocab[f"<|{kind}|>"] for kind in ("image", "audio", "video")}
    settings = {"max_position_embeddings": 1024, "use_bidirectional_attention": "vision" if bidirectional else None}
    config = getattr(transformers, f"{name}Config")(
        text_config=tiny.SHAPE | tiny_families.FAMILIES[decoder][1] | settings | {"pad_token_id": 7},
        vision_config=vision | {"patch_size": 4},
        audio_config=audio,
        **placeholders,
    )
    getattr(transformers, f"{name}Processor")(
        getattr(transformers, f"{name}AudioFeatureExtractor")(),
        getattr(transformers, f"{name}ImageProcessor")(patch_size=4, max_soft_tokens=140),
        text,
        getattr(transformers, f"{name}VideoProcessor")(patch_size=4, num_frames=3),
        GEMMA_TEMPLATE,
    ).save_pretrained(folder)
    tiny.save(getattr(transformers, f"{name}ForConditionalGeneration")(config), folder, placeholders.values())
    tensors = tensors_of(sharpen(folder))
    buffers = {"input_min": -1.5, "input_max": 2.0, "output_min": -2.0, "output_max": 1.5}  # all are often reached
    buffers |= {"std_bias": torch.linspace(-3, 3, 32), "std_scale": torch.linspace(0.1, 0.5, 32)}
    for key in tensors:
        if (buffer := key.rpartition(".")[2]) in buffers:
            tensors[key] = torch.as_tensor(buffers[buffer])
    write_shards(folder, tensors)
    return folder


def gemma4(folder):
    """Like the small models: per-layer inputs, shared KV, causal attention, clamped linear layers, and audio."""
    audio = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 48}
    audio |= {"subsampling_conv_channels": [128, 4]}
    return _gemma4(folder, "Gemma4", "gemma4_per_layer", False, GEMMA_TOWER | {"use_clipped_linears": True}, audio)


def gemma4_moe(folder):
    """Like the large models: experts, bidirectional attention, standardised features, and no audio."""
    return _gemma4(folder, "Gemma4", "gemma4_moe", True, GEMMA_TOWER | {"standardize": True}, None)


def gemma4_unified(folder):
    vision = {"mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 140}
    _gemma4(folder, "Gemma4Unified", "gemma4_unified", True, vision, {"audio_embed_dim": 640})
    assert tensors_of(folder).keys() > {
        "model.vision_embedder.patch_dense.weight",
        "model.embed_vision.embedding_projection.weight",
    }
    return folder
