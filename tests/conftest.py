import gc
import multiprocessing.dummy
import os
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

# nnU-Net reads this on import, and would start eight processes for every validation.
os.environ["nnUNet_def_n_proc"] = "1"  # noqa: SIM112
# Tests run side by side, and one's idle threads would otherwise spin on the cores that the other needs.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch
from hypothesis import settings

from nnunet_ext.core import graph
from support.workspace import Workspace

GC_THRESHOLD = 50_000
MAX_LOG_CHARACTERS = 8000
# The modules of either nnU-Net release that start process pools.
POOL_MODULES = (
    "nnunetv2.preprocessing.preprocessors.default_preprocessor",
    "nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor",
    "nnunetv2.utilities.pool_utils",
    "nnunetv2.evaluation.evaluate_predictions",
    "nnunetv2.ensembling.ensemble",
    "nnunetv2.postprocessing.remove_connected_components",
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("triton") and not (torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET")):
        pytest.skip("needs a CUDA device or Triton's interpreter")
    if item.get_closest_marker("slurm") and not item.config.getoption("--slurm"):
        pytest.skip("submits a job; needs --slurm")
    torch.manual_seed(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Add the training logs to a failure's report, since a GPU host's files may be gone when the report is read."""
    report = yield
    if report.failed and (directory := getattr(item, "funcargs", {}).get("tmp_path")):
        for log in sorted(directory.rglob("training_log_*.txt")):
            report.sections.append((str(log.relative_to(directory)), log.read_text()[-MAX_LOG_CHARACTERS:]))
    return report


def pytest_collection_modifyitems(items):
    """The longest tests start first, so that no process is left with one of them at the end."""
    items.sort(key=lambda item: item.path.name != "test_without_a_gpu.py")
    # The imported libraries' objects live to the end, and every collection would traverse them.
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)


@pytest.fixture(scope="session", autouse=True)
def process_pools_in_threads():
    """Each process of nnU-Net's pools would import torch again. Commands that a test starts keep their real pools."""
    threads = SimpleNamespace(get_context=lambda method: multiprocessing.dummy)
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in POOL_MODULES:
            if find_spec(name) and hasattr(module := import_module(name), "multiprocessing"):
                monkeypatch.setattr(module, "multiprocessing", threads)
        yield


@pytest.fixture(autouse=True)
def replays_count_as_faster(monkeypatch):
    """Whether a graph is kept must not depend on what else the machine is doing. Gives the real timer."""
    real = graph._seconds

    def seconds(work, inputs):
        work(inputs)
        return 0.001 if isinstance(work, graph.Graph) else 0.002

    monkeypatch.setattr(graph, "_seconds", seconds)
    return real


@pytest.fixture(scope="session")
def preprocessed(tmp_path_factory):
    """Phantoms, planned and preprocessed by nnU-Net's own command."""
    return Workspace.create(tmp_path_factory.mktemp("preprocessed"))


@pytest.fixture
def workspace(preprocessed, tmp_path, monkeypatch):
    """A private copy of `preprocessed`, with nnU-Net's variables pointing at it."""
    return preprocessed.copy_to(tmp_path / "workspace").activate(monkeypatch)


@pytest.fixture
def empty_workspace(tmp_path, monkeypatch):
    return Workspace(tmp_path / "workspace").activate(monkeypatch)


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=4, help="how often the fault test kills a training")
    parser.addoption("--slurm", action="store_true", help="also submit a job to this machine's Slurm")
