"""The scorer of the vision example, on a tiny model and a made-up folder in MMMU's layout."""

import importlib
import json
from pathlib import Path

import pyarrow.parquet
import pytest

from tests.support.pictures import encoded, picture
from tests.support.serving import serving

FIRST, SECOND = encoded(picture(1)), encoded(picture(2))
ROWS = [
    {"id": "q1", "question": "<image 1> is like <image 1>?", "options": "['<image 2>', \"it's not\"]", "answer": "B"},
    {"id": "q2", "question": "How long is <image 2>?", "options": "[]", "answer": "['24/7', '3.429']"},
]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples" / "vision_lora")
    return importlib.import_module


@pytest.fixture
def mmmu(tmp_path):
    pictures = {f"image_{n}": file and {"bytes": file, "path": "x"} for n, file in enumerate([FIRST, SECOND, None], 1)}
    (tmp_path / "Art").mkdir()
    for split in "validation", "test":
        table = pyarrow.Table.from_pylist([row | pictures for row in ROWS])
        pyarrow.parquet.write_table(table, tmp_path / "Art" / f"{split}-00000-of-00001.parquet")
    return tmp_path


def test_mmmu_s_questions_and_their_marking(example, mmmu):
    choice, free = example("questions").mmmu(mmmu)
    assert choice.parts[:5] == [FIRST, " is like ", "<image 1>", "?\nA. ", SECOND]
    assert free.parts[:3] == [FIRST, "How long is ", SECOND]
    assert list(map(choice.is_right, ["B", "Answer: (B).", "A, not B", "Both", ""])) == [1, 1, 0, 0, 0]
    assert list(map(free.is_right, ["3.43 m", "24/7", "124/7", "1 or 3.43", ""])) == [1, 1, 0, 0, 0]


def test_a_digit_may_be_spelt_out(example):
    seven = example("questions").Question("", [], ["7"])
    assert list(map(seven.is_right, [" 7", "Seven.", "7.", "17", "1 or 7", "seventy"])) == [1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize("dataset", ["digits", "mmmu"])
def test_the_server_and_peft_give_the_same_replies(example, start, vlm, mmmu, monkeypatch, capsys, dataset):
    flags = ["--mmmu", mmmu] if dataset == "mmmu" else ["--count", 2]
    with serving(start(vlm, ["tower"])) as http:
        flags += ["--url", http.base_url, "--peft", vlm.adapters["tower"], "--json", mmmu / "replies"]
        monkeypatch.setattr("sys.argv", ["score.py", "base", "tower", *map(str, flags)])
        example("score").main()
    replies = [list(each.values()) for each in json.loads((mmmu / "replies").read_text()).values()]
    assert [base != served == peft for base, served, peft in replies] == [True, True]
    assert capsys.readouterr().out.count(" of 2 right") == 3
