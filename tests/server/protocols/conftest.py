"""One server of a model that thinks and calls tools, and one of a model that sees, for all the protocols."""

import pytest

from tests.support.engines import checked_engine
from tests.support.scripted import TEMPLATES, marked_model
from tests.support.serving import serving

# It shows earlier thoughts and the ids that results answer, and has Qwen3's switch.
TEMPLATE = (
    TEMPLATES["hermes"]
    .replace("{{ m.content }}", "{{ m.tool_call_id }}{{ '(' ~ m.reasoning ~ ')' if m.reasoning }}{{ m.content }}")
    .replace("thought == 'closed'", "enable_thinking is false")
)


@pytest.fixture(scope="package")
def oracle(tmp_path_factory):
    return marked_model(tmp_path_factory.mktemp("protocols"))


@pytest.fixture(scope="package")
def engine(oracle):
    with checked_engine(oracle, chat_template=TEMPLATE) as engine:
        yield engine


@pytest.fixture(scope="package")
def http(engine):
    """Its fields are strict, so that a reply which is sent back is known to be understood in full."""
    with serving(engine, strict_fields=True) as client:
        yield client


@pytest.fixture(scope="package")
def seeing_http(vlm):
    with checked_engine(vlm, ["A"]) as engine, serving(engine) as client:
        yield client


@pytest.fixture
def prompts(engine, monkeypatch):
    """The texts of the prompts that the engine has been given."""
    seen, prepare_all = [], engine.prepare_all

    async def noting(requests):
        generations = await prepare_all(requests)
        seen.extend(engine.codec.decode(generation.result.prompt_token_ids) for generation in generations)
        return generations

    monkeypatch.setattr(engine, "prepare_all", noting)
    return seen
