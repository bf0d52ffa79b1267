"""What tenants share, and that it tells them nothing else."""

import itertools
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engines import checked_engine, greedy, together
from tests.support.internals import (
    runner_of,
    scheduler_of,
)
from tests.support.pictures import picture, says

_numbers = itertools.count()
SYSTEM = {"role": "system", "content": "You answer questions about trains, and nothing else."}


def asks(text, system=SYSTEM):
    return [system, {"role": "user", "content": text}]


def new_tenant(engine, **settings):
    return engine.tenants.put(f"t{next(_numbers)}", settings)[0].id


@pytest.fixture(scope="module")
def engine(lm):
    with checked_engine(lm) as engine:
        yield engine


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize(("chunk", "depth"), [(512, 1), (17, 2)])
def test_sixteen_tenants_prefill_one_system_prompt_once(start, lm, at_once, chunk, depth):
    engine = start(lm, max_num_batched_tokens=chunk, depth=depth)
    requests = [greedy(asks(f"Question {n}"), "A", 3, tenant=new_tenant(engine)) for n in range(16)]
    results = together(engine, requests) if at_once else [engine.batch([each])[0] for each in requests]
    for result in results:
        lm.check(result, "A")
    boundary = len(lm.processor.apply_chat_template([SYSTEM])["input_ids"])
    assert sorted(each.cached_tokens for each in results) == [0] + [boundary] * 15


WHOLE, BOUNDARY, NOTHING = "whole", "boundary", "nothing"


@pytest.mark.parametrize(
    ("writer", "reader", "hit"),
    [
        ({}, {}, BOUNDARY),
        ({"sharing": "private"}, {}, NOTHING),
        ({}, {"sharing": "private"}, NOTHING),
        ({"sharing": "group:a"}, {"sharing": "group:a"}, WHOLE),
        ({"sharing": "group:a"}, {"sharing": "group:b"}, BOUNDARY),
        ({"sharing": "group:a"}, {}, BOUNDARY),
        ({"cache_salt": "s"}, {"cache_salt": "s"}, NOTHING),
        ({"sharing": "group:a", "cache_salt": "s"}, {"sharing": "group:a", "cache_salt": "s"}, NOTHING),
        ({"own": True}, {"own": True}, NOTHING),
        ({"own": True}, {}, NOTHING),
        ({}, {"own": True}, NOTHING),
        ({"own": True, "sharing": "group:a"}, {"own": True, "sharing": "group:a"}, WHOLE),
    ],
)
def test_each_setting(engine, lm, writer, reader, hit):
    system = {"role": "system", "content": f"{next(_numbers)} is the number."}

    def run(sharing="boundaries", cache_salt=None, own=False):
        tenant = new_tenant(engine, sharing=sharing.replace(":", f":{system['content'].split()[0]}"))
        if own:
            engine.add_adapter("A", lm.adapters["A"], tenant=tenant)
        first, again = (
            engine.batch([greedy(asks("Hi", system), "A", 2, tenant=tenant, cache_salt=cache_salt)])[0] for _ in "12"
        )
        lm.check(first, "A")
        assert again.cached_tokens == len(again.prompt_token_ids) - 1
        return first

    run(**writer)
    result = run(**reader)
    boundary = len(lm.processor.apply_chat_template([system])["input_ids"])
    assert result.cached_tokens == {WHOLE: len(result.prompt_token_ids) - 1, BOUNDARY: boundary, NOTHING: 0}[hit]


def test_within_a_tenant_a_hit_may_end_anywhere(engine):
    tenant, edited = new_tenant(engine), {"role": "system", "content": SYSTEM["content"][:30] + "!"}
    engine.chat(asks("Hi"), "B", max_tokens=1, tenant=tenant)
    assert engine.chat(asks("Hi", edited), "B", max_tokens=1, tenant=tenant).cached_tokens == len("_system\n") + 30


@pytest.mark.parametrize("change", ["private", "deleted"])
def test_what_a_tenant_offered_is_withdrawn(engine, change):
    writer, messages = new_tenant(engine), asks("Hi", {"role": "system", "content": change})
    engine.chat(messages, max_tokens=1, tenant=writer)
    if change == "private":
        engine.tenants.put(writer, {"sharing": "private"})
    else:
        engine.tenants.delete(writer)
    reader = new_tenant(engine) if change == "private" else engine.tenants.put(writer, {})[0].id
    assert engine.chat(messages, max_tokens=1, tenant=reader).cached_tokens == 0


def test_a_template_that_folds_the_system_message_into_the_first_turn(start, lm):
    template = "{% for m in messages[1:] %}<user>{{ messages[0].content if loop.first }}\n\n{{ m.content }}{% endfor %}"
    engine = start(lm, [], chat_template=template)
    hits = [engine.chat(asks(f"Hi {n}"), max_tokens=1, tenant=new_tenant(engine)).cached_tokens for n in range(2)]
    assert hits == [0, len(f"<user>{SYSTEM['content']}\n\n")]


def test_a_picture_after_the_same_prefix_is_encoded_once_under_different_adapters(start, vlm):
    engine, messages = start(vlm), says("Look", picture(1), "?")
    for result, name in zip(
        together(engine, [greedy(messages, name, tenant=new_tenant(engine)) for name in "AB"]), "AB", strict=True
    ):
        vlm.check(result, name, vlm.inputs(messages)[1])
    assert (engine.stats().processor_runs, engine.stats().encoder_runs) == (1, 1)


TEXTS = st.sampled_from(["", "a", "ab", "ab" * 20, "ab" * 20 + "c", "a<end_of_utterance>user:"])
# A system message or none; then texts and the numbers of pictures, in turn.
PROMPTS = st.tuples(
    st.none() | TEXTS, st.lists(st.tuples(TEXTS, st.integers(0, 1)), max_size=2, unique_by=lambda each: each[1]), TEXTS
)


def test_another_s_prompt_matters_only_through_an_identical_whole_prefix(vlm, tmp_path):
    """The reader may also bring a copy of the adapter, or a template of its own that writes the very same text."""
    own_template = shutil.copytree(vlm.adapters["A"], tmp_path / "own")
    (own_template / "chat_template.jinja").write_text("{# its own #}" + vlm.processor.chat_template)

    @settings(max_examples=150, deadline=None, derandomize=True, database=None)
    @given(PROMPTS, st.data(), st.sampled_from([None, None, None, vlm.adapters["A"], own_template]), st.booleans())
    def check(written, data, own_adapter, at_once):
        read = tuple(
            data.draw(st.sampled_from([same, same, other]))
            for same, other in zip(written, data.draw(PROMPTS), strict=True)
        )
        seed, tenants = next(_numbers), [new_tenant(engine) for _ in range(2)]
        if own_adapter:
            engine.add_adapter("A", own_adapter, tenant=tenants[1])

        def messages(system, pairs, last):
            head = (
                [] if system is None else [{"role": "system", "content": [{"type": "text", "text": f"{seed}{system}"}]}]
            )
            return head + says(*(each for text, n in pairs for each in (text, picture(2 * seed + n, (9, 9)))), last)

        def length(conversation):
            return len(vlm.processor.tokenizer.encode(vlm.processor.apply_chat_template(conversation)))

        pictures = hit = 0
        if written[0] == read[0] and not own_adapter:
            pairs = [
                ours
                for ours, _ in itertools.takewhile(
                    lambda both: both[0] == both[1], zip(read[1], written[1], strict=False)
                )
            ]
            pictures, hit = len(pairs), length(messages(read[0], [], "")[:-1]) if read[0] is not None else 0
            if pairs:
                hit = len(vlm.inputs(messages(read[0], pairs, ""))[0]) - len("_assistant:")
        requests = [
            greedy(messages(*each), "A", 1, tenant=tenant)
            for each, tenant in zip((written, read), tenants, strict=True)
        ]
        before, computed[:] = engine.stats(), []
        results = together(engine, requests) if at_once else [engine.batch([each])[0] for each in requests]
        after, fresh = engine.stats(), len(written[1]) + len(read[1]) - pictures
        assert sorted(each.cached_tokens for each in results) == [0, hit]
        assert sum(computed) == sum(len(each.prompt_token_ids) for each in results) - hit
        assert (after.processor_runs - before.processor_runs, after.encoder_runs - before.encoder_runs) == (
            fresh,
            fresh,
        )
        seen.add((bool(hit), pictures, bool(own_adapter)))

    with checked_engine(vlm, ["A"], max_num_batched_tokens=64, kv_cache_memory_bytes=1 << 25) as engine:
        computed, seen, launch = [], set(), runner_of(engine).launch
        runner_of(engine).launch = lambda step: (
            computed.extend([*(len(each.tokens) for each in step.chunks), *[1] * len(step.decode_slots)]),
            launch(step),
        )[1]
        scheduler_of(engine).check = lambda: None  # it walks every page
        check()
    assert seen >= {(False, 0, False), (False, 0, True), (True, 0, False), (True, 1, False), (True, 2, False)}
