"""What is particular to Phi-4-multimodal: its layouts, its built-in LoRAs, audio and LongRoPE."""

import copy
import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from polyrank import ConfigError, RequestError
from polyrank.kernels.reference import ReferenceKernels
from polyrank.models.checkpoint import Checkpoint
from polyrank.models.weights import Weights
from tests.support import tiny_phi4
from tests.support.engines import checked_engine, greedy, together
from tests.support.exports import read, write
from tests.support.internals import runner_of
from tests.support.media import ROOMY, check, own_adapters
from tests.support.oracle import TOLERANCE, reported
from tests.support.pictures import clip, picture, says
from tests.support.without_towers import saved_without

X, SQUARE = picture(1, (168, 112)), picture(2, (448, 448))  # a square has no padding, which transformers mistreats
SHORT, LONGER = clip(1, 0.7), clip(2, 2.3)
KINDS = [["Only text"], [X, "?"], [SHORT, "?"], [SQUARE, SHORT, "?"], ["A", LONGER, "B", SHORT, X, LONGER, SQUARE]]


@pytest.fixture(scope="module")
def phi(families):
    return families("phi4mm")


@pytest.fixture(scope="module")
def engine(phi):
    with checked_engine(phi, own_adapters(phi), **ROOMY) as engine:
        yield engine


@pytest.mark.parametrize("layout", ["published", "native"])
def test_every_kind_of_request_shares_one_batch_and_one_graph(start, phi, layout):
    checkpoint = copy.copy(phi)
    checkpoint.source = phi.source if layout == "published" else phi.native
    engine = start(checkpoint, ["whole"], max_num_batched_tokens=8192, **ROOMY)
    assert [(each.name, each.modality, each.rank) for each in engine.adapters()] == [
        ("audio", "audio", 320),
        ("image", "image", 256),
        ("whole", None, 7),
    ]
    cases = [(items, name) for items in KINDS for name in (None, "whole")]
    cold, before = check(engine, phi, cases), engine.stats()
    names = [[each.name for each in result.adapters] for result in cold[1::2]]
    assert names == [["whole"], ["image", "whole"], ["audio", "whole"], ["image", "whole"], ["image", "whole"]]

    assert all(result.cached_tokens == len(result.prompt_token_ids) - 1 for result in check(engine, phi, cases))
    assert engine.widest_mix == 6
    assert engine.stats().graph_replays - before.graph_replays == 4  # every step, for all ten together
    assert engine.stats().graph_captures - before.graph_captures <= 1


@pytest.mark.parametrize(("chunk", "depth"), [(5, 1), (23, 2)])
def test_chunks_may_cut_through_a_clip(start, phi, chunk, depth):
    engine = start(phi, ["whole"], max_num_batched_tokens=chunk, depth=depth, **ROOMY)
    check(engine, phi, [([LONGER, "and", SHORT], "whole"), ([SHORT, "?"], None)])


@pytest.mark.parametrize("name", ["decoder", "tower", "projector"])
def test_a_tenant_s_adapter_on_any_part_stacks_on_the_speech_lora(engine, phi, name):
    check(engine, phi, [([SHORT, "?"], name), ([SHORT, X, "?"], name)])


def test_a_picture_changes_the_lora_and_the_audio_projector_of_all_before_it(start, phi):
    engine = start(phi, [], **ROOMY)
    check(engine, phi, [(["x" * 40, SHORT], None)])
    (both,) = check(engine, phi, [(["x" * 40, SHORT, X], None)])
    assert both.cached_tokens == 0
    assert (engine.stats().encoder_runs, engine.stats().projector_runs) == (2, 3)


@pytest.mark.parametrize("seconds", [0.025, 40.0, 40.03, 85.0])
def test_clips_around_the_encoder_s_window(engine, phi, seconds):
    check(engine, phi, [([clip(3, seconds), "?"], None)])


def test_markers_place_the_media_of_their_message(engine):
    def answer(*items):
        (result,) = engine.batch([greedy(says(*items))])
        return result.prompt_token_ids, result.choices[0].token_ids

    marked = answer(X, SQUARE, SHORT, "A<|audio_1|>B<|image_1|>C<|image_2|>")
    assert marked == answer("A", SHORT, "B", X, "C", SQUARE)
    assert bytes(answer("<|image_1|>")[0][1:-2]) == b"<|image_1|>"
    with pytest.raises(RequestError, match=r"messages\.0\.content has 2 markers such as <\|image_1\|>, but 1 image"):
        answer(X, "<|image_1|><|image_2|>")


def test_a_request_with_a_picture_crosses_4096_tokens(engine, phi):
    """transformers' own `generate` loses the context there, so the oracle takes a whole pass for each token."""
    messages = says(X, "x" * (4094 - len(phi.inputs(says(X))[0])))
    tokens, inputs = phi.inputs(messages)
    crossing, short = together(engine, [greedy(messages, "decoder", 5), greedy(says(X, "xx"), "decoder", 5)])
    assert (crossing.prompt_token_ids, len(tokens)) == (tokens, 4094)
    answer, (values, places) = crossing.choices[0].token_ids, reported(crossing.choices[0].tokens)
    before, after = (phi.logprobs(("vision", "decoder"), tokens, answer[:count], inputs) for count in (3, 5))
    assert (values - torch.cat([before, after[3:]])[places]).abs().max() < TOLERANCE
    assert (before - after[:3]).abs().max() > 10 * TOLERANCE
    phi.check(short, ("vision", "decoder"), phi.inputs(says(X, "xx"))[1])


def test_either_end_token_stops(engine):
    for token in 257, 262:  # the config's, and <|end|>
        assert engine.generate("Hi", max_tokens=3, logit_bias={token: 100}).choices[0].token_ids == [token]


def test_an_adapter_trained_on_the_published_code(engine, phi, tmp_path):
    folder = shutil.copytree(phi.adapters["whole"], tmp_path / "old")
    tensors = {
        tiny_phi4.published_path(key): each for key, each in load_file(folder / "adapter_model.safetensors").items()
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    fields = json.loads((folder / "adapter_config.json").read_text()) | {"target_modules": ".*"}
    (folder / "adapter_config.json").write_text(json.dumps(fields))
    assert any("audio_projection.vision.0" in key for key in tensors)
    assert engine.add_adapter("old", folder).digest == engine.adapter("whole").digest


def test_built_in_loras_are_beyond_the_rank_limit_and_can_be_replaced(start, phi):
    engine = start(phi, ["decoder"], max_lora_rank=16, default_mm_loras={"audio": phi.adapters["whole"]}, **ROOMY)
    check(engine, phi, [([X, "?"], "decoder")])
    (heard,) = engine.batch([greedy(says(SHORT), "decoder")])
    phi.check(heard, ("whole", "decoder"), phi.inputs(says(SHORT))[1])
    with pytest.raises(ConfigError, match=r"The image adapter: .*--lora-memory-bytes"):
        start(phi, [], lora_memory_bytes=1 << 16)


def test_the_full_size_checkpoint_is_accounted_for(tmp_path):
    """The totals are those of the published index."""
    shape = {"vocab_size": 200064, "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 32}
    shape |= {"num_attention_heads": 24, "num_key_value_heads": 8, "torch_dtype": "bfloat16"}
    ranks = {"vision": 256, "speech": 320}
    config = tiny_phi4.published_config(tiny_phi4.decoder_config(shape, 48), 1024, 16, 1536, 24, 500, ranks)
    tiny_phi4.write_small_files(tmp_path, config)
    checkpoint = Checkpoint(str(tmp_path))
    with torch.device("meta"):
        native = transformers.Phi4MultimodalForCausalLM(copy.deepcopy(checkpoint.config)).state_dict()
    shapes = {tiny_phi4.published_name(name): each.shape for name, each in native.items() if name != "lm_head.weight"}
    for name, each in native.items():
        for lora, rank in ranks.items() if re.fullmatch(rf"{tiny_phi4.DECODER_LINEARS}\.weight", name) else ():
            shapes[name.replace(".weight", f".lora_A.{lora}.weight")] = rank, each.shape[1]
            shapes[name.replace(".weight", f".lora_B.{lora}.weight")] = each.shape[0], rank

    read = []

    def reader(shape):
        return lambda: (read.append(torch.empty(shape, dtype=checkpoint.dtype, device="meta")), read[-1])[1]

    kernels = ReferenceKernels(torch.device("meta"), checkpoint.dtype)
    with Weights({name: reader(shape) for name, shape in shapes.items()}, kernels, checkpoint.family.rename) as weights:
        model, built_in = checkpoint.load(weights, 8192)
    assert (len(shapes), len(read), sum(each.nbytes for each in read)) == (2047, 2047, 11_148_920_768)
    assert built_in.keys() == {"image", "audio"}
    assert (model.decoder.rope.switch, model.decoder.rope.tables[0].shape[1]) == (4096, 96)


def test_a_further_trained_copy_of_a_built_in_lora_gets_a_notice(start, phi, tmp_path):
    """vllm#14119. A LoRA from the same seed has the same A, and is no copy."""
    engine = start(phi, [], **ROOMY)
    tensors, config = read(phi.adapters["vision"])
    torch.manual_seed(0)
    noise = {key: tensor.std() * torch.randn_like(tensor) for key, tensor in tensors.items()}
    tuned = write(tmp_path / "tuned", {key: tensors[key] + noise[key] / 2 for key in tensors}, config)
    apart = write(tmp_path / "apart", {key: (noise if "lora_B" in key else tensors)[key] for key in tensors}, config)

    def notices(name, source, **options):
        return " ".join(filter(lambda text: "copy" in text, engine.add_adapter(name, source, **options).notices))

    assert re.fullmatch(r"It is a near copy of 'image'.* modality=image [^.]*", notices("tuned", tuned))
    assert not notices("apart", apart)
    assert not notices("same", phi.adapters["vision"])
    (stacked,) = engine.batch([greedy(says(X), "tuned", 1)])
    assert [adapter.name for adapter in stacked.adapters] == ["image", "tuned"]
    assert not notices("mine", tuned, modality="image")
    assert not notices("mine", phi.adapters["vision"])
    assert "near copy of 'mine'" in notices("tuned", tuned)


def test_a_checkpoint_from_the_vision_recipe_serves_text_and_images(start, phi, tmp_path, caplog):
    engine = start(saved_without(phi, tmp_path / "model", r"audio_embed|\.speech\."), ["decoder"], **ROOMY)
    check(engine, phi, [([X, "?"], "decoder"), (["Only text"], None)])
    assert engine.modalities == ("image",)
    assert "has no speech LoRA" not in caplog.text
    with pytest.raises(RequestError, match="saved without its audio tower"):
        engine.chat(says(SHORT))


def test_a_modality_limited_to_0_loads_no_tower_and_its_adapters_still_fit(start, engine, phi):
    limited = start(phi, ["whole"], limit_mm_per_prompt={"image": 0}, **ROOMY)
    assert runner_of(limited).model.encoders.keys() == {"audio"}
    assert limited.adapter("whole").digest == engine.adapter("whole").digest
    check(limited, phi, [([SHORT, "?"], "whole")])
