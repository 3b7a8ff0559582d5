"""Runs the CUDA tests on a machine with no GPU: under the dry run, and in Triton's interpreter."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from benchmarks.dry_run.driver import missing_requirement
from benchmarks.dry_run.test_files import list_cuda_test_files
from nnunet_ext.store.fold_folder import FINAL
from support.workspace import load_checkpoint

PROJECT = Path(__file__).parents[2]
DRY_RUN = ("-m", "benchmarks.dry_run")
# The kernels are compiled but never run, so optimising them is wasted time.
UNOPTIMIZED_KERNELS = {"DISABLE_PTXAS_OPT": "1"}
pytestmark = pytest.mark.skipif(bool(missing_requirement()), reason=f"needs {missing_requirement()}")
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="those tests run on this machine's GPU")


def python(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    environment |= {"OMP_NUM_THREADS": "1", "nnUNet_n_proc_DA": "1", **variables}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=environment, cwd=PROJECT, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-4000:]
    return result.stdout


def assert_all_pass(launcher, marks, **variables):
    options = "-q", "-p", "no:cacheprovider", "-m", marks
    summary = python(*launcher, "-m", "pytest", *options, *list_cuda_test_files(), **variables)
    assert re.search(r"\d+ passed", summary)
    assert "skipped" not in summary.splitlines()[-1]


@without_a_gpu
def test_the_compiled_cuda_tests_pass_under_the_dry_run():
    assert_all_pass(DRY_RUN, "cuda and inductor and not needs_values", **UNOPTIMIZED_KERNELS)


@without_a_gpu
def test_the_eager_cuda_tests_pass_under_the_dry_run_with_values():
    assert_all_pass([*DRY_RUN, "--values"], "cuda and not inductor")


@without_a_gpu
def test_the_kernels_are_right_in_tritons_interpreter():
    if tuple(map(int, version("triton").split(".")[:2])) < (3, 8):
        pytest.skip("older interpreters fail with NumPy 2.4")
    assert_all_pass([], "triton", TRITON_INTERPRET="1")


@pytest.mark.parametrize(
    ("name", "network", "settings"),
    [("nnUNetTrainerSCANeXt", "scanext", ["depths=1"]), ("nnUNetTrainer3DTUMasked", "3dtu", ["cells=1"])],
)
def test_two_processes_train_resume_and_validate_one_fold(workspace, tmp_path, name, network, settings):
    workspace.plan(network, "epochs=2", "iterations_per_epoch=8", "batch_size=3", "patch_size=8,16,16", *settings)
    script = PROJECT / "tests/support/train_one_rank.py"
    with ThreadPoolExecutor() as threads:
        outputs = list(threads.map(lambda rank: python(*DRY_RUN, "--values", script, name, rank, tmp_path), (0, 1)))
    (start, first), (_, second) = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert torch.equal(first, second)
    assert not torch.equal(first, start)
    assert "without a CUDA graph, as the step exchanges values" in outputs[0]
    fold = workspace.model(name) / "fold_0"
    assert load_checkpoint(fold / FINAL)["current_epoch"] == 2
    assert len(list(fold.glob("validation/*.nii.gz"))) == 2
    assert (fold / "validation/summary.json").exists()
