"""Small checkpoints with random weights, saved as the hub has them, for checks that can download nothing."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

IMAGE_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def tokenizer(*specials: str, words: Sequence[str] = (), **options: Any) -> Any:
    """Returns a byte-level tokenizer.

    Token n is byte n, so most characters take several tokens. The `words` follow from 256, and then the special
    tokens. Without its last letter, each word must be a letter or another word.
    """
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    vocabulary = {letter: byte for byte, letter in bytes_to_unicode().items()}
    vocabulary |= {word: number for number, word in enumerate(words, 256)}
    backend = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", *specials])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", **options)


def save(model: Any, folder: Path, never_said: Collection[int] = ()) -> Path:
    """Fills a transformers model with seeded noise, and saves it.

    Fresh norms and biases are ones and zeros, and fresh matrices are too small to matter: both hide mistakes.
    transformers finds media by token id, so a model must not answer with a placeholder: list those in `never_said`.
    """
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            parameter.data = noise * parameter[0].numel() ** -0.5
        else:
            mean = 1 if name.endswith("weight") else 0
            parameter.data = 0.2 * noise + mean
    model.get_output_embeddings().weight.data[list(never_said)] = 0
    model.save_pretrained(folder, max_shard_size="200KB")
    return folder


def idefics3(folder: Path, text_config: Mapping[str, Any], words: Sequence[str] = (), patch_size: int = 16) -> Path:
    """Saves a Llama with a vision tower. By default a tile is 4 embeddings, and a square image has 5 tiles."""
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    text = tokenizer("<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *grid, words=words)
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 128}, max_image_size={"longest_edge": 64})
    embeddings = (32 // patch_size) ** 2
    transformers.Idefics3Processor(
        images, text, image_seq_len=embeddings, chat_template=IMAGE_TEMPLATE
    ).save_pretrained(folder)
    tower = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config={"model_type": "llama", **text_config},
        vision_config={**tower, "image_size": 64, "patch_size": patch_size},
        image_token_id=text.convert_tokens_to_ids("<image>"),
        scale_factor=2,
        pad_token_id=None,
    )
    return save(transformers.Idefics3ForConditionalGeneration(config), folder)
