"""`polyrank bench startup` on a tiny model, with floors that are quick to import."""

import json

import pytest

from polyrank.bench.serving import startup
from polyrank.cli import main


def test_it_measures_a_real_server_against_each_floor(lm, tmp_path, monkeypatch, capsys):
    floors = {"empty": "pass", "ballast": "ballast = b'x' * 50_000_000"}
    monkeypatch.setattr(startup, "FLOORS", floors)
    monkeypatch.setattr(startup, "_SETTLE_SECONDS", 0)
    main(["bench", "startup", lm.source, "--repeats", "1", "--adapters", "2", "--json", str(tmp_path / "report")])
    report = json.loads((tmp_path / "report").read_text())
    (empty,), (ballast,), (server,) = report["runs"].values()
    assert ballast["resident_bytes"] - empty["resident_bytes"] == pytest.approx(50e6, rel=0.1)
    assert server["resident_bytes_after_adapters"] > ballast["resident_bytes"]
    assert report["ratios"]["ballast"]["time"] == server["seconds"] / ballast["seconds"]
    assert report["ratios"]["empty"]["memory"] == server["resident_bytes"] / (
        empty["resident_bytes"] + report["weight_bytes"]
    )
    assert "After 2 adapters" in capsys.readouterr().out
