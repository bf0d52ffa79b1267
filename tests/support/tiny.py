"""Tiny random checkpoints, saved as the hub has them."""

import transformers

from polyrank.bench import random_checkpoints
from polyrank.bench.random_checkpoints import IMAGE_TEMPLATE, save, tokenizer  # noqa: F401

VOCABULARY = 320
TEXT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ speaker | default('assistant') }}:{% endif %}"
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


def text_model(folder, kind, **settings):
    config = transformers.AutoConfig.for_model(kind, **SHAPE | settings)
    text = tokenizer()
    text.chat_template = TEXT_TEMPLATE
    text.save_pretrained(folder)
    return save(transformers.AutoModelForCausalLM.from_config(config), folder)


def idefics3(folder):
    return random_checkpoints.idefics3(folder, SHAPE)
