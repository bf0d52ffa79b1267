"""Tiny random checkpoints, saved as the hub has them."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 320
TEXT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ speaker | default('assistant') }}:{% endif %}"
)
IMAGE_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": None,
}


def tokenizer(*specials, **options):
    """Token n is byte n, so most characters take several tokens. Special tokens follow from 256."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    backend = Tokenizer(models.BPE({letter: byte for byte, letter in bytes_to_unicode().items()}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", *specials])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", **options)


def save(model, folder, never_said=()):
    """Fresh norms and biases are ones and zeros, and fresh matrices are too small to matter: both hide mistakes.

    transformers finds media by token id, so a model must not answer with a placeholder.
    """
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            parameter.data = noise * parameter[0].numel() ** -0.5
        else:
            parameter.data = 0.2 * noise + name.endswith("weight")
    model.lm_head.weight.data[list(never_said)] = 0
    model.save_pretrained(folder, max_shard_size="200KB")
    return folder


def text_model(folder, kind, **settings):
    config = transformers.AutoConfig.for_model(kind, **SHAPE | settings)
    text = tokenizer()
    text.chat_template = TEXT_TEMPLATE
    text.save_pretrained(folder)
    return save(transformers.AutoModelForCausalLM.from_config(config), folder)


def idefics3(folder):
    """A tile is 4 embeddings; a square picture has 5 tiles."""
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    text = tokenizer("<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *grid)
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 128}, max_image_size={"longest_edge": 64})
    transformers.Idefics3Processor(images, text, image_seq_len=4, chat_template=IMAGE_TEMPLATE).save_pretrained(folder)
    tower = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config={"model_type": "llama", **SHAPE},
        vision_config={**tower, "image_size": 64, "patch_size": 16},
        image_token_id=text.convert_tokens_to_ids("<image>"),
        scale_factor=2,
        pad_token_id=None,
    )
    return save(transformers.Idefics3ForConditionalGeneration(config), folder)
