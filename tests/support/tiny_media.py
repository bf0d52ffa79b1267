"""Tiny random vision-language checkpoints, with the tensor names and configs that the hub's repositories have."""

import json
import re

import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support import tiny

TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 3, "num_attention_heads": 2}
LLAVA_TEMPLATE = (
    "{% for m in messages %}{{ m.role | upper }}: {% for p in m.content if p.type == 'image' %}{{ '<image>\\n' }}"
    "{% endfor %}{% for p in m.content if p.type == 'text' %}{{ p.text }} {% endfor %}{% endfor %}ASSISTANT:"
)
QWEN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<|vision_start|><|' + p.type + '_pad|><|vision_end|>' }}{% endfor %}<|im_end|>"
    "{% endfor %}<|im_start|>assistant"
)
GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role + '\\n' }}{% for p in m.content %}"
    "{{ '<start_of_image>' if p.type == 'image' else p.text }}{% endfor %}<end_of_turn>{% endfor %}<start_of_turn>model"
)


def tensors_of(folder):
    return {name: tensor for shard in folder.glob("*.safetensors") for name, tensor in load_file(shard).items()}


def write_shards(folder, tensors):
    for old in folder.glob("model*.safetensors*"):
        old.unlink()
    places = {name: f"model-0000{1 + index % 3}-of-00003.safetensors" for index, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({name: tensors[name].clone() for name in tensors if places[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def _as_on_the_hub(folder, prefixes):
    """`save_pretrained` leaves out the tower's `vision_model`, which the published files have."""
    pattern = r"^vision_tower\.(vision_model\.)?"
    tensors = {re.sub(pattern, "vision_tower.vision_model.", name): each for name, each in tensors_of(folder).items()}
    assert {name.split(".")[0] for name in tensors} == prefixes
    write_shards(folder, tensors)
    return folder


def _adding(text, start):
    start_id = text.convert_tokens_to_ids(start)
    text.backend_tokenizer.post_processor = processors.TemplateProcessing(f"{start} $A", None, [(start, start_id)])
    return text


def llava(folder, **settings):
    """As Llama's does, its tokenizer adds a start token and puts a space before the first word only."""
    letters = [f"<0x{byte:02X}>" for byte in range(256)]
    backend = Tokenizer(models.BPE({each: at for at, each in enumerate([*letters, "▁"])}, [], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(["</s>", "<s>", "<image>"])
    text = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    config = transformers.LlavaConfig(
        text_config={"model_type": "llama", **tiny.SHAPE},
        vision_config={"model_type": "clip_vision_model", **TOWER, "image_size": 56, "patch_size": 14},
        image_token_index=259,
        **settings,
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=56)
    strategy = config.vision_feature_select_strategy
    transformers.LlavaProcessor(
        images, _adding(text, "<s>"), 14, strategy, LLAVA_TEMPLATE, num_additional_image_tokens=1
    ).save_pretrained(folder)
    tiny.save(transformers.LlavaForConditionalGeneration(config), folder, [259])
    return _as_on_the_hub(folder, {"language_model", "vision_tower", "multi_modal_projector"})


GEMMA_SHAPE = {"num_hidden_layers": 3, "head_dim": 24, "query_pre_attn_scalar": 40, "sliding_window": 11}
GEMMA_SHAPE |= {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}


def gemma3(folder):
    """A picture is 16 embeddings, more than the sliding window. Runs of newlines are single tokens."""
    roles = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    specials = *roles.values(), "<start_of_turn>", "<end_of_turn>", "<bos>"
    text = tiny.tokenizer(*specials, bos_token="<bos>", extra_special_tokens=roles)
    text.add_tokens(["\n" * count for count in range(2, 6)])
    config = transformers.Gemma3Config(
        text_config=tiny.SHAPE | GEMMA_SHAPE,
        vision_config={**TOWER, "image_size": 64, "patch_size": 8, "vision_use_head": False},
        mm_tokens_per_image=16,
        **{f"{role}_index": text.convert_tokens_to_ids(token) for role, token in roles.items()},
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 64, "width": 64})
    transformers.Gemma3Processor(images, _adding(text, "<bos>"), GEMMA_TEMPLATE, 16).save_pretrained(folder)
    tiny.save(transformers.Gemma3ForConditionalGeneration(config), folder, [config.image_token_id])
    return _as_on_the_hub(folder, {"language_model", "vision_tower", "multi_modal_projector"})


def qwen(folder, name, tower, text_settings, patch=14):
    tokens = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    roles = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
    config = getattr(transformers, f"{name}Config")(
        text_config=tiny.SHAPE | text_settings,
        vision_config={"depth": 3, "num_heads": 2, "patch_size": patch, **tower},
        tie_word_embeddings=name == "Qwen2VL",
        **{role: 258 + index for index, role in enumerate(roles)},
    )
    size = {"shortest_edge": (4 * patch) ** 2, "longest_edge": (16 * patch) ** 2}
    images = transformers.Qwen2VLImageProcessor(size=size, patch_size=patch)
    if name.startswith("Qwen3"):
        videos = transformers.Qwen3VLVideoProcessor(size=size | {"longest_edge": 2 * size["longest_edge"]})
        processor = transformers.Qwen3VLProcessor
    else:
        videos = transformers.Qwen2VLVideoProcessor(size=size)
        processor = getattr(transformers, f"{name}Processor")
    processor(images, tiny.tokenizer(*tokens), videos, chat_template=QWEN_TEMPLATE).save_pretrained(folder)
    return tiny.save(getattr(transformers, f"{name}ForConditionalGeneration")(config), folder, [260, 261])


def _flattened(folder):
    """Qwen2's published configs have no `text_config`, and their RoPE is of type `mrope`."""
    fields = json.loads((folder / "config.json").read_text())
    text = {name: value for name, value in fields.pop("text_config").items() if name in tiny.SHAPE}
    rope = {"rope_theta": 100.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    window = {"sliding_window": 4, "use_sliding_window": False}
    (folder / "config.json").write_text(json.dumps(text | rope | window | fields))
    assert {name.split(".")[0] for name in tensors_of(folder)} - {"lm_head"} == {"model", "visual"}
    return folder


def qwen2_vl(folder):
    return _flattened(qwen(folder, "Qwen2VL", {"embed_dim": 32, "hidden_size": 64, "mlp_ratio": 2}, {}))


def qwen2_5_vl(folder):
    tower = {"hidden_size": 32, "intermediate_size": 40, "out_hidden_size": 64}
    return _flattened(qwen(folder, "Qwen2_5_VL", tower | {"window_size": 56, "fullatt_block_indexes": [1]}, {}))


QWEN3_TOWER = {"hidden_size": 32, "intermediate_size": 40, "out_hidden_size": 64, "num_position_embeddings": 25}
QWEN3_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 3, 3], "mrope_interleaved": True}


def qwen3_vl(folder, name="Qwen3VL", **settings):
    text = {"num_hidden_layers": 3, "head_dim": 24, "rope_parameters": QWEN3_ROPE, **settings}
    return qwen(folder, name, QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}, text, patch=16)
