"""One decoder has different paths in transformers' classes. A checkpoint or an adapter may come from any of them."""

import re

DECODER_PATHS = ("model", "model.language_model", "model.text_model")

# What is before a decoder's modules in a text class, a multimodal class of any age, and either one without its LM head.
_PREFIX = re.compile(
    r"(model\.)?((language|text)_model\.(model\.)?)?"
    r"(?=layers\.|(embed_tokens(_per_layer)?|norm|embedding_norm|per_layer_\w+)(\.|$))"
)
_HEAD_PREFIX = re.compile(r"^language_model\.(?=lm_head\b)")


def in_decoder(path: str, decoder_path: str) -> str:
    """Returns the path that a module of the decoder, or its head, has in a model whose decoder is at `decoder_path`."""
    prefix = _PREFIX.match(path)
    return f"{decoder_path}.{path[prefix.end() :]}" if prefix else _HEAD_PREFIX.sub("", path)
