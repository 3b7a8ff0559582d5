import json
import sys

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import binary_erosion

from benchmarks.accuracy import __main__ as benchmark
from benchmarks.accuracy import datasets
from benchmarks.accuracy.contenders import Contender
from benchmarks.accuracy.schedule import Scheduler, divide_into_epochs
from benchmarks.accuracy.study import Study
from benchmarks.accuracy.table import markdown_table, mean_dice, verdict
from nnunet_ext.core.errors import InputError
from support.workspace import DATASET, call


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["accuracy", "-d", "1", "-device", "cpu", *map(str, arguments)])
    benchmark.main()


def result(contender, length, *dice):
    scores = {f"case{index}": row for index, row in enumerate(dice)}
    sizes = {"batch_size": 2, "steps": 10, "seconds": 60, "parameters": 1e6}
    return {"contender": contender, "length": length, "dice": scores, **sizes}


def test_a_study_scores_real_predictions_and_goes_on_where_it_stopped(workspace, tmp_path, monkeypatch):
    options = ["-o", tmp_path / "study", "--minutes", 0.1, "--pace-seconds", 0.1, "--contenders", "3dtu+preset=tiny"]
    with pytest.raises(InputError, match="no split by patient"):
        run(monkeypatch, *options)
    call("nnunet-ext", "split", "-d", 1, "--group-by", ".+", "--folds", 3)
    (pace := tmp_path / "study/paces/3dtu+preset=tiny+batch_size=2/pace.json").parent.mkdir(parents=True)
    pace.write_text("0.1")
    run(monkeypatch, *options, "--batch-size", 2)
    (folder,) = (tmp_path / "study/runs").iterdir()
    finished = json.loads((folder / "result.json").read_text())
    assert finished["steps"] == 30
    assert sorted(finished["dice"]) == json.loads((workspace.preprocessed / "splits_final.json").read_text())[0]["val"]
    for case, dice in finished["dice"].items():
        files = (parent / f"{case}.nii.gz" for parent in (folder / "predictions", workspace.raw / "labelsTr"))
        found, truth = (sitk.GetArrayFromImage(sitk.ReadImage(file)) == 1 for file in files)
        assert dice[0] == pytest.approx(2 * (found & truth).sum() / (found.sum() + truth.sum()))
    assert (tmp_path / "study/plot.png").exists()
    assert not workspace.results.exists()

    (folder / "result.json").unlink()
    monkeypatch.setattr("subprocess.run", None)
    run(monkeypatch, *options, "--batch-size", 2)
    assert json.loads((folder / "result.json").read_text()) == finished
    with pytest.raises(InputError, match=r"other conditions \(fold 0 -> 1"):
        run(monkeypatch, *options, "-f", 1)


class PacedByHand(Scheduler):
    def pace(self, contender):
        request = contender.request()
        costs = {"stock": 2, "scanext": 0.2, "3dtu": 0.3}
        return costs.get(contender.kind, 2 * (request.options.width / 32) ** 1.5) * request.layout.batch_size / 2


@pytest.mark.parametrize(("minutes", "batch_size"), [(12, 2), (900, 5), (9000, 7)])
def test_stock_gets_twice_the_time_and_a_batch_that_leaves_it_enough_steps(monkeypatch, minutes, batch_size):
    monkeypatch.setattr(Study, "stock_plans", lambda _: {"configurations": {"3d_fullres": {"batch_size": 7}}})
    scheduler = PacedByHand(Study("", DATASET, 0, None, True, "cpu", 1), 0)
    stock, ours, narrow = scheduler.runs([*map(Contender, ["stock", "scanext", "unet-narrow"])], minutes, None, None)
    assert 1 <= stock.steps_per_epoch * stock.epochs * batch_size / (60 * minutes) < 1.02
    assert 0.98 < ours.steps_per_epoch * ours.epochs * 0.1 * batch_size / (30 * minutes) <= 1
    assert str(narrow.in_full) == f"unet-narrow+width=8+batch_size={batch_size}"


@given(st.floats(300, 1e6))
def test_rounding_to_epochs_favours_stock(steps):
    assert 0.98 * steps < np.prod(divide_into_epochs(steps, False)) <= steps <= np.prod(divide_into_epochs(steps, True))


def test_stock_keeps_the_network_that_nnunet_planned(workspace):
    planned = workspace.plans("nnUNetPlans")["configurations"]["3d_fullres"]
    patch = ",".join(map(str, planned["patch_size"]))
    for text in ("stock", f"stock+patch_size={patch}"):
        assert Contender.parse(text).plans(workspace.plans("nnUNetPlans"))["configurations"]["3d_fullres"] == planned
    with pytest.raises(InputError, match="stock nnU-Net takes only"):
        Contender.parse("stock+lr=0.1")


def test_dice_is_averaged_over_cases_then_classes_and_skips_what_neither_side_has():
    assert mean_dice(result("stock", "1 min", [0.8, np.nan, np.nan], [0.6, 0.2, np.nan])) == pytest.approx(0.45)


def test_targets_are_judged_against_the_matching_run():
    results = [
        result("stock", "12 min", [0.80], [0.80]),
        result("stock", "6 min", [0.10], [0.10]),
        result("stock", "300 steps", [0.80], [0.80]),
        result("scanext", "6 min", [0.79], [0.79]),
        result("scanext", "300 steps", [0.79], [0.79]),
        result("3dtu", "6 min", [0.802], [0.802]),
        result("3dtu-masked", "6 min", [0.70], [0.80]),
    ]
    assert [verdict(one, results) for one in results[3:]] == ["MISSED", "met", "met, close: add a seed", "MISSED"]
    assert "-0.050 (-0.100 to +0.000)" in markdown_table(results, {})
    assert "-0.050 (-0.050 to -0.050)" in markdown_table(results, {"case0": "one", "case1": "one"})


def test_the_tubes_are_too_thin_to_have_an_inside():
    _, tubes = datasets.make_tubes(np.random.default_rng(0), (32, 32, 32))
    assert tubes.sum() > 200
    assert not binary_erosion(tubes, np.ones((3, 3, 3))).any()


def test_cropping_keeps_labels_in_place(workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "CROP_EDGE", 20)
    datasets.crop_around_labels(workspace.raw, tmp_path / "cropped")
    whole, part = (sitk.ReadImage(f / "labelsTr/phantom_000.nii.gz") for f in (workspace.raw, tmp_path / "cropped"))
    assert part.GetSize() == (16, 20, 16)
    restored = sitk.Resample(part, whole, interpolator=sitk.sitkNearestNeighbor)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(restored), sitk.GetArrayFromImage(whole))
