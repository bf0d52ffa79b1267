"""`polyrank verify` passes what is right, and fails what is wrong."""

import json
import shutil

import pytest
import rich.console
from safetensors.torch import load_file, save_file

from polyrank.cli import main
from polyrank.core.frontend.tokenizer import Tokenizer
from polyrank.lora.peft.settings import Settings
from tests.models.test_families import LONGROPE
from tests.support import tiny, tiny_families
from tests.support.media import FAMILIES
from tests.support.oracle import Oracle
from tests.support.pictures import clip, encoded, filmed, picture, recorded, video


@pytest.fixture
def verify(capsys, monkeypatch):
    """Gives the table's rows without the answers."""
    monkeypatch.setattr("rich._console", rich.console.Console(width=300))

    def verify(*arguments):
        main(["verify", *map(str, arguments), "--kv-cache-memory-bytes", str(16 << 20)])
        lines = capsys.readouterr().out.splitlines()
        rows = [[cell.strip() for cell in line.split("│")[1:-1]] for line in lines if line.startswith("│")]
        assert lines[-1] == f"All {len(rows)} answers equal transformers + PEFT within 0.002"
        return {(row[0], row[1]): float(row[-2] or 0) for row in rows}

    return verify


@pytest.mark.parametrize("name", sorted(set(FAMILIES) - {"phi4mm"}))
def test_every_family(verify, families, name):
    oracle = families(name)
    effects = verify(oracle.source, oracle.adapters["whole"], oracle.adapters["tower"])
    mixes = ["image", "video", "image + video"] if name.startswith("qwen") else ["image"]
    assert len(effects) == 3 * (1 + len(mixes))
    assert {case for case, effect in effects.items() if effect > 0.02} == {
        ("text", "adapter-1"),
        *((mix, adapter) for mix in mixes for adapter in ("adapter-1", "adapter-2")),
    }


@pytest.mark.parametrize(
    ("name", "mixes"),
    [
        ("qwen3_5_moe", ["image", "video", "image + video"]),
        ("gemma4_unified", ["image", "audio", "video", "image + audio + video"]),
        ("mistral3", ["image"]),
    ],
)
def test_later_families_with_the_user_s_video(verify, families, tmp_path, name, mixes):
    oracle = families(name)
    file = tmp_path / "x.mp4"
    file.write_bytes(filmed(*video(1)["video"]))
    flags = ["--video", file] if "video" in mixes else []
    effects = verify(oracle.source, oracle.adapters["whole"], "--max-tokens", 2, *flags)
    assert [mix for (mix, _), effect in effects.items() if effect > 0.02] == ["text", *mixes]


@pytest.mark.parametrize("name", tiny_families.FAMILIES)
def test_text_families_under_adapters_on_all_their_layers(verify, tmp_path, name):
    oracle = tiny_families.make_adapters(Oracle(tiny_families.build(tmp_path / "model", name), tmp_path))
    effects = verify(oracle.source, oracle.adapters["A"], oracle.adapters["B"], "--max-tokens", 2)
    assert [effect > 0.02 for effect in effects.values()] == [False, True, True]


@pytest.mark.parametrize("layout", ["source", "native"])
def test_phi4_with_the_user_s_files(verify, families, tmp_path, layout):
    phi, image, audio = families("phi4mm"), tmp_path / "x.png", tmp_path / "x.flac"
    image.write_bytes(encoded(picture(1, (448, 448))))
    audio.write_bytes(recorded(*clip(1, 1, 44100)["audio"], "FLAC"))
    effects = verify(getattr(phi, layout), phi.adapters["whole"], "--image", image, "--audio", audio)
    assert [case for case, effect in effects.items() if effect > 0.02] == [
        ("text", "adapter-1"),
        ("image", "image"),
        ("image", "image + adapter-1"),
        ("audio", "audio"),
        ("audio", "audio + adapter-1"),
        ("image + audio", "image"),
        ("image + audio", "image + adapter-1"),
    ]


def test_old_keys_processor_settings_and_a_modality_s_adapter(verify, families, tmp_path):
    qwen = families("qwen2_vl")
    folder = shutil.copytree(qwen.adapters["whole"], tmp_path / "old")
    weights, settings = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    tensors = load_file(weights).items()
    save_file({key.replace(".language_model", "").replace("model.visual", "visual"): v for key, v in tensors}, weights)
    changes = {"target_modules": "all-linear", "alpha_pattern": {r"^visual\.blocks\.0\..*": 60}}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | changes))
    flags = ["--mm-processor-kwargs", '{"max_pixels": 9000}']
    flags += ["--default-mm-loras", json.dumps({"image": str(qwen.adapters["tower"])})]
    assert verify(qwen.source, folder, *flags)["image", "image + adapter-1"] > 0.02


def test_a_text_model_without_a_template_across_longrope_s_switch(verify, tmp_path):
    tiny.text_model(tmp_path, "phi3", **LONGROPE)
    (tmp_path / "chat_template.jinja").unlink()
    assert verify(tmp_path, "--prompt", "x" * 29) == {("text", "none"): 0}


def test_a_wrong_scale_fails(verify, lm, monkeypatch):
    assert verify(lm.source, lm.adapters["A"])["text", "adapter-1"] > 0.02
    monkeypatch.setattr(Settings, "ranks_and_scales", lambda self, modules, _: dict.fromkeys(modules, (8, 2.02)))
    with pytest.raises(SystemExit, match="1 of 2 answers differ"):
        verify(lm.source, lm.adapters["A"])


def test_wrong_tokens_fail(verify, lm, monkeypatch, capsys):
    encode = Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda *arguments, **options: [7, *encode(*arguments, **options)])
    with pytest.raises(SystemExit, match="1 of 1 answers differ"):
        verify(lm.source)
    assert "the prompts differ" in capsys.readouterr().out


def test_bad_arguments_are_named(verify, lm, vlm):
    for arguments, cause in [
        ([lm.source, "--image", __file__], "takes no image"),
        ([vlm.source, "--image", __file__], r"test_verify\.py cannot be used: it is not a whole image"),
        ([lm.source, vlm.adapters["tower"]], "Adapter '.*tower': The adapter holds"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            verify(*arguments)
