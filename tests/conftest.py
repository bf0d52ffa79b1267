import functools
import gc
import importlib.metadata
import os
import re
import sys

import pytest

gc.set_threshold(20_000)  # as the command does, before the long imports

import torch  # noqa: E402

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.failures"]

from polyrank.core.engine import tune_interpreter  # noqa: E402
from tests.support import tiny, tiny_media, tiny_towers  # noqa: E402
from tests.support.cuda_stand_in.build import Unavailable, build  # noqa: E402
from tests.support.engines import checked_engine  # noqa: E402
from tests.support.forked_ranks import ForkedRank  # noqa: E402
from tests.support.interpreter import set_up_the_interpreter  # noqa: E402
from tests.support.oracle import MediaOracle, Oracle  # noqa: E402
from tests.support.stores import postgres, s3  # noqa: E402, F401
from tests.support.tiny_phi4 import Phi4Oracle  # noqa: E402

DECODER = r"^model\.(language_model\.|text_model\.)?layers\."
TOWER = r"vision_tower|vision_model|visual\.blocks|img_processor|audio_embed\.encoder|audio_tower|patch_dense"
PROJECTOR = r"projector|connector|merger|img_projection|_proj_for_|embedding_projection"
LONGEST = """replicas triton real_models cuda_path robustness scripts cli storage expert_and_hybrid_families
    media_families general_model install parallel console bench_gpu verify shared_state sharing tenants""".split()


def pytest_configure():
    set_up_the_interpreter()


def pytest_collection_finish():
    """As in a server. Or each full collection would walk all that has been imported, and threads would wait long."""
    tune_interpreter()


@pytest.fixture(scope="session", autouse=True)
def ranks_from_a_fork_server():
    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():
            patch.setattr("polyrank.core.distributed.workers.start_process", ForkedRank)
        yield


@pytest.fixture(scope="session", autouse=True)
def entry_points_read_once():
    """Each engine would read the metadata of all installed packages. A test that adds a package changes `sys.path`."""

    @functools.cache
    def read(group, path):
        return importlib.metadata.entry_points(group=group)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("polyrank.models.families.entry_points", lambda group: read(group, tuple(sys.path)))
        yield


def pytest_collection_modifyitems(items):
    """The longest files go first, so that the workers end together."""
    places = {f"test_{name}": place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture(scope="session")
def lm(tmp_path_factory):
    """A tiny Llama, with adapters A to D of different ranks and targets."""
    oracle = Oracle(tiny.text_model(tmp_path_factory.mktemp("lm"), "llama"), tmp_path_factory.mktemp("lm-adapters"))
    oracle.make_adapter("A", r=8)
    oracle.make_adapter("B", r=3, target_modules=["q_proj", "v_proj"])
    oracle.make_adapter("C", r=40, lora_alpha=20, target_modules=["k_proj", "up_proj", "down_proj"])
    oracle.make_adapter("D", r=16, use_rslora=True, lora_alpha=4)
    return oracle


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    """A tiny Idefics3, with adapters on its decoder, on its tower as well, and on its projector."""
    oracle = Oracle(tiny.idefics3(tmp_path_factory.mktemp("vlm")), tmp_path_factory.mktemp("vlm-adapters"))
    oracle.make_adapter("A", r=8, target_modules=r".*text_model.*_proj")
    oracle.make_adapter("B", r=5, target_modules=r".*text_model.*(q|v)_proj")
    oracle.make_adapter("tower", r=4, target_modules=["q_proj", "v_proj", "fc1"])
    oracle.make_adapter("projector", r=4, target_modules=["modality_projection.proj"])
    oracle.make_adapter("projector2", r=4, target_modules=["modality_projection.proj"])
    return oracle


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    """Builds each multimodal family once, with adapters on its decoder, tower and projector, and on all three."""

    @functools.cache
    def family(name):
        folder = tmp_path_factory.mktemp(name)
        if name == "phi4mm":
            oracle = Phi4Oracle(folder)
        else:
            module = next(module for module in (tiny, tiny_media, tiny_towers) if hasattr(module, name))
            oracle = MediaOracle(getattr(module, name)(folder / "model"), folder)
        for part, pattern in {"decoder": DECODER, "tower": TOWER, "projector": PROJECTOR, "whole": ""}.items():
            layers = oracle.model.named_modules()
            paths = [path for path, each in layers if type(each) is torch.nn.Linear and re.search(pattern, path)]
            if paths := [path for path in paths if path != "lm_head"]:  # Gemma's projector has no linear layer
                oracle.make_adapter(part, r=2 + len(part), target_modules=paths)
        return oracle

    return family


@pytest.fixture
def start():
    """Starts a float32 engine on an oracle's model and adapters, and closes it after the test."""
    engines = []

    def start(oracle, adapters=None, **options):
        engines.append(checked_engine(oracle, adapters, **options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """The stand-in CUDA driver's library."""
    try:
        return build(tmp_path_factory.mktemp("stand-in"))
    except Unavailable as error:
        pytest.skip(str(error))
