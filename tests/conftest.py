import gc
import os
from dataclasses import dataclass
from typing import Any

# TransformerLens may try to install packages; no test may let it.
os.environ.update(PIP_NO_INDEX="1", UV_OFFLINE="1", TQDM_DISABLE="1", MPLBACKEND="agg")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

import shapes

shapes.enforce()

import pytest
import tiny
from hypothesis import settings

import tl_window as tw

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

KINDS = [(family, "bridge") for family in tiny.CONFIGS]
KINDS += [(family, "hooked") for family in tiny.CONFIGS if tiny.HAS_HOOKED and family not in tiny.BRIDGE_ONLY]
MOST_WORKERS = 4
# The default tests take bridges of a few families that are unlike one another. The others' tests are thorough.
FIRST_FAMILIES = {"llama", "gpt2", "gemma2", "qwen2_moe"}


def pytest_xdist_auto_num_workers(config):
    """The slow tests need all of the memory, and so run one at a time."""
    return 0 if config.option.markexpr == "slow" else min(os.cpu_count(), MOST_WORKERS)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        family, kind = parameters.get("case") or (parameters.get("mixture"), "bridge")
        if kind == "bridge" and family is not None and family not in FIRST_FAMILIES:
            item.add_marker(pytest.mark.thorough)


@pytest.fixture(scope="session", autouse=True)
def _spare_the_libraries():
    """Keep the collector from searching a million imported objects for garbage, again and again."""
    import transformer_lens  # noqa: F401

    gc.freeze()


@pytest.fixture(autouse=True)
def _check_shapes_afresh():
    shapes.calls.clear()


@dataclass
class Case:
    family: str
    plain: Any
    subject: Any
    kind: str = "bridge"


@pytest.fixture(scope="session", params=KINDS, ids="-".join)
def case(request, tmp_path_factory):
    """Each family under each TransformerLens class, beside the plain model with the same weights."""
    family, kind = request.param
    plain, words = tiny.plain(family), tiny.tokenizer(family=family)
    model = tiny.bridge(plain, words) if kind == "bridge" else tiny.hooked(plain, tmp_path_factory.mktemp("m"), words)
    return Case(family, plain, tw.calibrate(model, tiny.PROMPTS), kind)


@pytest.fixture(scope="session")
def llama():
    plain = tiny.plain("llama")
    return Case("llama", plain, tw.calibrate(tiny.bridge(plain), tiny.PROMPTS))


@pytest.fixture(scope="session")
def planted():
    return tiny.planted()


@pytest.fixture
def small_batches(planted, monkeypatch):
    """The planted model, taking one dose's prompts at a time."""
    monkeypatch.setattr(planted.engine, "batch_rows", 12)
    return planted


@pytest.fixture(params=["bridge", *(["hooked"] if tiny.HAS_HOOKED else [])])
def own(request, tmp_path):
    """A subject that a test may abuse."""
    plain = tiny.plain("llama")
    return tw.calibrate(tiny.bridge(plain) if request.param == "bridge" else tiny.hooked(plain, tmp_path), tiny.PROMPTS)


@pytest.fixture(scope="session")
def planted_folder(tmp_path_factory):
    """The planted model as a checkpoint, with a behaviour file beside it."""
    folder = tmp_path_factory.mktemp("planted")
    tiny.planted_plain().save_pretrained(folder)
    tiny.tokenizer(None).save_pretrained(folder)
    behavior = tiny.shouting()
    (folder / "shouting.toml").write_text(
        f"prompts = {behavior.prompts}\nregex = '^[A-Z]+$'\nhorizon = 20\n"
        f"[contrast]\nwith_it = {behavior.contrast[0]}\nwithout_it = {behavior.contrast[1]}\n"
    )
    return folder


@pytest.fixture(scope="session")
def shouted(planted):
    """The planted controller's full ladder."""
    return tw.sweep(planted, tiny.CONTROLLER, tiny.shouting())


@pytest.fixture(scope="session")
def smol():
    return tw.calibrate(tw.load("HuggingFaceTB/SmolLM2-135M-Instruct", "cpu"))
