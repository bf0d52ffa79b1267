"""The routing policy, its keys, and the simulator that drives it."""

import json
import random
from collections import Counter
from dataclasses import replace

import pytest

from polyrank.bench.cluster.simulator import simulate
from polyrank.bench.cluster.step_costs import TERMS, StepCosts
from polyrank.bench.cluster.zipf import Fleet
from polyrank.cli import main
from polyrank.cluster.affinity import adapter_names, keys_of
from polyrank.cluster.policy import Affinity
from polyrank.tenants.scope import Scope

COSTS = StepCosts(dict(zip(TERMS, (0.03, 0.004, 0.003, 0, 0, 0.002), strict=True)), 0.02, 64, 512)
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def chat(*parts, system="Be brief."):
    content = [each if isinstance(each, dict) else {"type": "text", "text": each} for each in parts]
    return {"messages": [{"role": "system", "content": system}, {"role": "user", "content": content}]}


def common(first, second):
    return len(set(keys_of(*first)) & set(keys_of(*second)))


def test_keys_follow_the_tenants_sharing():
    body, a, b = chat(PICTURE, "long " * 99), Scope("a"), Scope("b")
    every = len(set(keys_of(body, a, [])))
    assert common((body, a, []), (body, b, [])) == 2  # the system message, and all up to the end of the picture
    assert common((body, a, []), (chat("Hi", PICTURE), b, [])) == 1
    assert common((body, a, []), (chat(PICTURE, system="Be long."), b, [])) == 0
    for apart in replace(b, sharing="private"), replace(a, salt="s"), replace(b, own_adapter=True):
        assert common((body, a, []), (body, apart, [])) == 0
    assert common((body, replace(a, sharing="group:g"), []), (body, replace(b, sharing="group:g"), [])) == every
    assert common((body, a, ["x"]), (body, a, ["y"])) == 1  # the picture
    assert common(({"prompt": "x" * 999}, a, ["x"]), ({"prompt": "x" * 999}, b, ["x"])) == 1  # the adapter


def test_a_conversation_has_the_same_keys_in_every_protocol():
    text, scope = "long " * 99, Scope("a")
    system = [{"type": "text", "text": each} for each in ("x-anthropic-billing-header: 1", "Be brief.")]
    for body in (
        {"instructions": "Be brief.", "input": text},
        {"instructions": "Be brief.", "input": [{"role": "user", "content": [{"type": "input_text", "text": text}]}]},
        {"system": system, "messages": [{"role": "user", "content": text}]},
    ):
        assert keys_of(body, scope, ["x"]) == keys_of(chat(text), scope, ["x"])
    result = {"type": "tool_result", "content": "Rain"}  # it is no media item, which other tenants could share
    assert common((chat(result), scope, []), (chat(result), Scope("b"), [])) == 1


def test_a_conversation_keeps_its_keys_and_a_uuid_is_none():
    first = chat("Hi", PICTURE)
    later = {
        "messages": [*chat("Hi", PICTURE | {"uuid": "u"})["messages"], {"role": "assistant", "content": "a" * 999}]
    }
    assert set(keys_of(first, Scope(), [])) < set(keys_of(later, Scope(), []))


def test_any_json_has_keys():
    generator, words = (
        random.Random(0),
        "messages prompt model adapters role content type text name tools system".split(),
    )

    def value(depth):
        kinds = [lambda: generator.choice([None, 1, 2.5, True, *words])]
        kinds += [lambda: [value(depth - 1) for _ in range(generator.randrange(3))], lambda: mapping(depth - 1)] * (
            depth > 0
        )
        return generator.choice(kinds)()

    def mapping(depth):
        return {word: value(depth) for word in generator.sample(words, 5)}

    for body in (mapping(4) for _ in range(2000)):
        assert all(len(key) == 16 for key in keys_of(body, Scope(), adapter_names(body)))


@pytest.mark.parametrize("open_at_once", [1, 40])
def test_one_hot_adapter_is_spread_within_the_bounds(open_at_once):
    policy, loads, served, running = Affinity(), dict.fromkeys("abcd", 0), Counter(), []
    for _ in range(4000):
        running.append(chosen := policy.choose([b"hot"], loads))
        loads[chosen] += 1
        served[chosen] += 1
        assert loads[chosen] <= 14
        if len(running) == open_at_once:
            loads[running.pop(0)] -= 1
    assert max(served.values()) <= 1.25 * 1000


def test_gateways_agree_and_a_lost_replica_moves_only_its_own():
    keys, loads = [b"%d" % number for number in range(200)], dict.fromkeys("abcde", 0)
    homes = [Affinity().choose([key], loads) for key in keys]
    del loads["e"]
    moved = [home for key, home in zip(keys, homes, strict=True) if Affinity().choose([key], loads) != home]
    assert moved == ["e"] * homes.count("e") != []


@pytest.mark.parametrize(
    ("fleet", "most_loads"),
    [(Fleet(2, 128, 16, 16, 2048, 8, 100, 1000), 0.85), (Fleet(20, 2000, 48, 48, 8192, 160, 4000, 4000), 0.5)],
    ids=["2", "20"],
)
def test_on_zipf_traffic_affinity_loads_less_and_hits_more(fleet, most_loads):
    plain, ours = (simulate(fleet, COSTS, routing) for routing in ("round-robin", "affinity"))
    assert ours["adapter_loads_per_request"] < most_loads * plain["adapter_loads_per_request"]
    assert ours["prefix_hit_rate"] > plain["prefix_hit_rate"]
    assert max(ours["busiest_by_requests"], ours["busiest_by_open_requests"]) <= 1.25


def test_one_user_s_time_is_the_sum_of_its_steps():
    fleet = Fleet(1, 1, 1, 1, 2048, users=1, warm_up=1, requests=10, prefix_tokens=64, own_tokens=16, output_tokens=8)
    figures = simulate(fleet, COSTS, "affinity")
    assert 1 / figures["requests_per_second"] == pytest.approx(8 * (0.03 + 0.004) + 16 * 0.003, rel=0.01)
    assert figures["prefix_hit_rate"] == pytest.approx(0.8, abs=0.01)


def test_the_command_times_a_model_and_labels_its_figures(lm, tmp_path, capsys):
    small, report = "--replicas 3 --adapters 50 --users 6 --warm-up 0 --requests 60".split(), tmp_path / "report.json"
    main(["bench", "capacity", lm.source, *small, "--json", str(report)])
    first = capsys.readouterr().out
    assert "simulated" in first and "measured" not in first
    assert sum(json.loads(report.read_text())["costs"]["seconds"].values()) > 0
    main(["bench", "capacity", "--costs", str(report), *small])
    assert capsys.readouterr().out == first
