"""Tiny embedders, rerankers and classifiers, and their adapters. The libraries that save them are the oracles."""

import copy
import threading
import zlib
from types import SimpleNamespace

import peft
import torch
import transformers
from tokenizers import processors

from tests.support import tiny
from tests.support.engines import eventually
from tests.support.internals import on_the_engine_s_thread, unread_messages

CLS, SEP, PAD = 256, 257, 258
TEXTS = [
    "a",
    "A text of some length, which fills more than two pages.",
    "A text of some length, which ends another way, <pad> and has a padding token in it. Ünïcödé!",
    "short one",
]
_ENCODER = {"num_key_value_heads": None, "pad_token_id": PAD}
_DECODER = {"pad_token_id": PAD, "head_dim": 16}
_WINDOWS = {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
SETTINGS = {
    "bert": _ENCODER,
    "roberta": _ENCODER | {"type_vocab_size": 1},
    "xlm-roberta": _ENCODER | {"type_vocab_size": 1},
    "camembert": _ENCODER | {"type_vocab_size": 1},
    "distilbert": _ENCODER | {"hidden_dim": 88},
    "modernbert": _ENCODER | _WINDOWS | {"local_attention": 10, "cls_token_id": CLS, "sep_token_id": SEP},
    "gemma3_text": _DECODER | _WINDOWS | {"sliding_window": 44, "use_bidirectional_attention": True},
    "qwen2": _DECODER | {"is_causal": False},
    "qwen3": _DECODER,
    "llama": _DECODER,
    "gpt2": _ENCODER,
    "lfm2": {"pad_token_id": PAD, "layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
}


def checkpoint(folder, kind, loader=transformers.AutoModel, chat_template=None, **changes):
    """Saves a random model. Its tokenizer has a token for each byte, and frames texts as BERT's does."""
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (kind == "bert")]
    text = tiny.tokenizer("<pad>", pad_token="<pad>", model_input_names=names, chat_template=chat_template)
    text.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|im_start|> $A <|im_end|>",
        pair="<|im_start|> $A <|im_end|> $B:1 <|im_end|>:1",
        special_tokens=[("<|im_start|>", CLS), ("<|im_end|>", SEP)],
    )
    text.save_pretrained(folder)
    settings = {name: value for name, value in (tiny.SHAPE | SETTINGS[kind] | changes).items() if value is not None}
    model = loader.from_config(transformers.AutoConfig.for_model(kind, **settings))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        is_matrix = parameter.ndim > 1
        parameter.data = noise * parameter.shape[-1] ** -0.5 if is_matrix else 0.2 * noise + name.endswith("weight")
    model.save_pretrained(folder)
    return str(folder)


def randomise(model, name):
    """Gives an adapter that was just added weights that matter."""
    torch.manual_seed(zlib.crc32(name.encode()))
    for key, parameter in model.named_parameters():
        if "lora_B" in key or "modules_to_save" in key:
            parameter.data.normal_(std=0.5 * parameter.shape[-1] ** -0.5)


def with_adapter(model, folder, **settings):
    """Returns a copy of a sentence-transformers model with an adapter, which it saves in `folder`."""
    adapted = copy.deepcopy(model)
    adapted.add_adapter(peft.LoraConfig(**{"target_modules": "all-linear", "r": 4} | settings))
    randomise(adapted, folder.name)
    adapted.transformers_model.save_pretrained(folder)
    return adapted


def classifier_adapter(source, folder, labels, resize=None, **settings):
    """Saves a SEQ_CLS adapter with PEFT, and returns a function from token ids to its logits."""
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        source, num_labels=labels, ignore_mismatched_sizes=True, dtype=torch.float32
    )
    if resize:
        base.resize_token_embeddings(resize, mean_resizing=False)
        base.config.pad_token_id = resize - 1
    config = peft.LoraConfig(**{"task_type": "SEQ_CLS", "target_modules": "all-linear", "r": 4} | settings)
    model = peft.get_peft_model(base, config).eval()
    randomise(model, folder.name)
    model.save_pretrained(folder, save_embedding_layers=bool(resize))

    def logits(ids, **inputs):
        with torch.no_grad():
            return model(input_ids=torch.tensor([ids]), **inputs).logits[0]

    logits.config = base.config
    return logits


def served(source, **adapters):
    """What the `start` fixture takes."""
    return SimpleNamespace(source=str(source), adapters=adapters)


def hold_until_queued(engine, count):
    """Holds the engine's next step back until this many sequences have arrived, so that they share their steps."""
    held = threading.Event()

    def hold():
        held.set()
        eventually(lambda: unread_messages(engine) >= count)

    on_the_engine_s_thread(engine, hold)
    held.wait()


def assert_close(actual, expected, tolerance=1e-4):
    actual, expected = (torch.as_tensor(values, dtype=torch.float32) for values in (actual, expected))
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() < tolerance
