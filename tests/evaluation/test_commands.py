import json
import re
import shutil
from dataclasses import replace

import matplotlib
import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.evaluation.evaluate_predictions import compute_metrics
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO

from nnunet_ext.core.errors import InputError
from nnunet_ext.data.phantoms import write_phantom_dataset
from nnunet_ext.evaluation.cross_validations import compare_models
from nnunet_ext.evaluation.folder_scores import AllScores
from nnunet_ext.evaluation.study_report import StudyReport
from nnunet_ext.inference.model import load_model
from support.models import REGIONS, read
from support.results import add_run, rewrite, rows
from support.workspace import call, edit_json

ODD_NAME = "=1+1 <script>alert(1)</script> $x^$ 50% a---b !`"


def write_report(comparison, folder):
    return StudyReport.of(comparison).write_cross_validation(folder)


@pytest.fixture
def scored(tmp_path):
    """Three cases whose predictions lie a slice too high. The last one's lacks the lesion."""
    write_phantom_dataset(tmp_path, 3, 0, shape=(12, 24, 20), spacing=(4, 1, 1.5))
    for index, path in enumerate(sorted((tmp_path / "labelsTr").iterdir())):
        rewrite(path, tmp_path / "found" / path.name, lambda x, top=2 - index // 2: np.roll(x, 1, 0).clip(max=top))
    return tmp_path


def evaluate(folder):
    call(
        "nnunet-ext",
        "evaluate",
        folder / "labelsTr",
        folder / "found",
        "-djfile",
        folder / "dataset.json",
        "-o",
        folder / "out",
    )
    return rows(folder / "out/metrics.csv"), json.loads((folder / "out/metrics_summary.json").read_text())


@pytest.mark.parametrize(
    ("description", "classes", "ignore"),
    [
        ({}, [1, 2], None),
        (REGIONS, [(1, 2), 2], None),
        ({"labels": {"background": 0, "organ": 1, "ignore": 2}}, [1], 2),
    ],
)
def test_dice_and_iou_are_nnunets(scored, description, classes, ignore):
    edit_json(scored / "dataset.json", lambda content: content.update(description))
    for path in (scored / "found").iterdir() if ignore else ():
        rewrite(path, path, lambda labels: labels.clip(max=1))
    table, summary = evaluate(scored)
    files = [[str(scored / side / f"phantom_00{i}.nii.gz") for side in ("labelsTr", "found")] for i in range(3)]
    expected = [
        each for pair in files for each in compute_metrics(*pair, SimpleITKIO(), classes, ignore)["metrics"].values()
    ]
    assert [(float(row["dice"]), float(row["iou"])) for row in table] == [(e["Dice"], e["IoU"]) for e in expected]
    assert [float(row["volume_reference"]) for row in table] == [6 * e["n_ref"] for e in expected]
    assert summary["miou"] == pytest.approx(np.mean([each["IoU"] for each in expected]))


def test_distances_are_in_millimetres_and_missing_structures_are_counted(scored):
    edit_json(scored / "dataset.json", lambda content: content["labels"].update({ODD_NAME: 3}))
    table, summary = evaluate(scored)
    assert list(table[0])[:8] == ["case", "label", "dice", "iou", "hd95", "nsd", "assd", "avg_hd"]
    assert (table[0]["case"], table[0]["label"], table[0]["hd95"]) == ("phantom_000", "organ", "4.0")
    assert float(table[7]["hd95"]) == pytest.approx(np.linalg.norm([48, 24, 30]))
    assert (table[2]["label"], table[2]["dice"]) == (f"'{ODD_NAME}", "")
    assert [summary["mean"][key] for key in ("cases", "missed", "spurious", "absent")] == [6, 1, 0, 3]


def test_a_2d_image_has_no_top_or_bottom(tmp_path):
    for side, edge in (("labelsTr", 12), ("found", 15)):
        (tmp_path / side).mkdir()
        sitk.WriteImage(
            sitk.GetImageFromArray(np.pad(np.ones((edge, 9), "u1"), [(2, 18 - edge), (2, 2)])),
            tmp_path / side / "a.png",
        )
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "cell": 1}, "file_ending": ".png"}))
    (row,), _ = evaluate(tmp_path)
    assert (float(row["hd95"]), float(row["volume_reference"])) == (3, 108)
    assert float(row["avg_hd"]) == pytest.approx((9 * 3 + 2 * 2 + 2 * 1) / 44)


@pytest.mark.parametrize(
    "fault", ["no prediction of phantom_001", "phantom_001: .* another grid: spacing", "phantom_001: .* value 7"]
)
def test_a_prediction_that_cannot_be_scored_is_named(scored, fault):
    path = scored / "found/phantom_001.nii.gz"
    if "grid" in fault:
        sitk.WriteImage(sitk.GetImageFromArray(read(path)), path)
    elif "value" in fault:
        rewrite(path, path, lambda labels: 7 * labels)
    else:
        path.unlink()
    with pytest.raises(InputError, match=fault):
        evaluate(scored)
    assert not (scored / "out").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(
            ({"labels": {"background": 0, "organ": 1, "lesion": value}}, f"lesion is {re.escape(json.dumps(value))}")
            for value in (1.5, float("inf"), float("nan"), None, "N/A", [], [1, 2.5])
        ),
        ({"labels": ["background", "organ"]}, "missing or no object"),
        ({"labels": {"Background": 0, "organ": 1}}, "Background label not declared"),
        ({"file_ending": "nii.gz"}, "needs a `file_ending`"),
        ({"file_ending": ".gz"}, "no reader for file_ending '.gz'"),
    ],
)
def test_a_mistake_in_dataset_json_is_named(scored, change, message):
    edit_json(scored / "dataset.json", lambda content: content.update(change))
    with pytest.raises(InputError, match=message):
        evaluate(scored)


def test_label_values_may_be_written_as_text_or_with_a_decimal_point(scored):
    expected = evaluate(scored)
    edit_json(scored / "dataset.json", lambda content: content["labels"].update(organ="1", lesion=2.0))
    assert evaluate(scored) == expected


def compare(workspace, *options):
    verdict = call("nnunet-ext", "compare", "-d", 1, *options).splitlines()[-1]
    return verdict, {row["model"]: row for row in rows(workspace.results / "comparison/models.csv")}


def test_compare_picks_the_better_model_and_keeps_names_as_text(workspace):
    labels = {"background": 0, "organ": 1, ODD_NAME: 2}
    edit_json(workspace.preprocessed / "dataset.json", lambda content: content.update(labels=labels))
    network = load_model(add_run(workspace, "unet", 2)).networks[0]
    add_run(workspace, "3dtu", 0)
    verdict, models = compare(workspace)
    stock, ours = models["nnUNetTrainer"], models["nnUNetTrainer3DTU"]
    assert verdict.startswith("Use nnUNetTrainer3DTU: ")
    assert float(ours["difference"]) == pytest.approx(1 - float(stock["dice"]))
    assert float(ours["p_holm"]) == pytest.approx(2 / 64, abs=0.005)
    assert float(stock["hours_per_fold"]) == 1.5
    assert float(stock["million_parameters"]) == sum(weight.numel() for weight in network.parameters()) / 1e6
    page = (workspace.results / "comparison/report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert page.count('src="data:image') == page.count("src=") > 6
    escaped = r"\$x\textasciicircum{}\$ 50\% a-{}-{}-b !\textasciigrave{}"
    assert escaped in (workspace.results / "comparison/labels.tex").read_text()
    assert rows(workspace.results / "comparison/cases.csv")[1]["label"] == f"'{ODD_NAME}"


def test_compare_resamples_patients_and_pairs_only_models_of_one_split(workspace):
    add_run(workspace, "unet", 2)
    add_run(workspace, "3dtu", 0)
    other_split = add_run(workspace, "scanext", 0, folds=((0, 1, 3), (2, 4, 5)))
    patients = {f"phantom_00{case}": str(case // 3) for case in range(6)}
    (workspace.preprocessed / "splits_record.json").write_text(json.dumps({"patients": patients, "held_out": []}))
    shutil.rmtree(workspace.raw)
    verdict, models = compare(workspace)
    assert verdict == "These 6 cases cannot tell nnUNetTrainer3DTU apart from nnUNetTrainer."
    assert (models["nnUNetTrainerSCANeXt"]["dice"], models["nnUNetTrainerSCANeXt"]["p_holm"]) == ("1.0", "")

    shutil.rmtree(other_split)
    shutil.rmtree(workspace.model("nnUNetTrainer", "nnUNetPlans") / "fold_1")
    _, models = compare(workspace, "--baseline", "nnUNetTrainer3DTU")
    assert [(row["cases"], row["difference"][:1]) for row in models.values()] == [("3", ""), ("3", "-")]


def test_a_cascade_costs_both_of_its_stages(workspace):
    stages = add_run(workspace, "unet", 2, name="low"), add_run(workspace, "unet", 0, name="fine", previous_stage="low")
    counts = [sum(weight.numel() for weight in load_model(stage).networks[0].parameters()) for stage in stages]
    _, models = compare(workspace)
    assert [float(models[f"nnUNetTrainer {name}"]["hours_per_fold"]) for name in ("low", "fine")] == [1.5, 3]
    assert float(models["nnUNetTrainer fine"]["million_parameters"]) == sum(counts) / 1e6


def test_compare_before_any_training_says_what_to_run(workspace):
    shutil.rmtree(workspace.preprocessed)
    with pytest.raises(InputError, match="train some with `nnunet-ext crossval`"):
        compare(workspace)


def test_a_report_of_a_thousand_cases_stays_small(workspace, tmp_path):
    add_run(workspace, "unet", 2)
    comparison, rng = compare_models(workspace.dataset, (), None, 2), np.random.default_rng(0)
    entry = comparison.entries[0]
    more = {f"case_{i}": {name: AllScores(*rng.beta(8, 1, 14)) for name in ("organ", "lesion")} for i in range(994)}
    many = [replace(entry, title=title, scores={**entry.scores, **more}, is_paired=False) for title in "abcd"]
    assert write_report(replace(comparison, entries=[entry, *many]), tmp_path).stat().st_size < 1e6


def test_the_report_ignores_the_plot_style_that_training_leaves_behind(workspace, tmp_path):
    add_run(workspace, "unet", 2)
    comparison = compare_models(workspace.dataset, (), None, 2)
    expected = write_report(comparison, tmp_path).read_text()
    with matplotlib.rc_context({"font.size": 30}):
        assert write_report(comparison, tmp_path).read_text() == expected


def test_a_2d_model_is_compared_with_a_3d_one(workspace):
    add_run(workspace, "unet", 0)
    add_run(workspace, "unet", 2, name="2d")
    verdict, models = compare(workspace)
    assert verdict.startswith("Use nnUNetTrainer 3d_fullres: ")
    assert float(models["nnUNetTrainer 2d"]["gpu_gib_estimate"]) > 0.75


def test_no_reference_is_passed_over_for_its_ending_its_link_or_its_unicode_form(scored):
    expected = [row["dice"] for row in evaluate(scored)[0]]
    sitk.WriteImage(sitk.ReadImage(scored / "labelsTr/phantom_000.nii.gz"), scored / "labelsTr/phantom_000.nii")
    with pytest.raises(InputError, match="it has both"):
        evaluate(scored)
    (scored / "labelsTr/phantom_000.nii.gz").unlink()
    (scored / "labelsTr/phantom_002.nii.gz").rename(scored / "labelsTr/z\u00fc.nii.gz")
    (scored / "found/phantom_002.nii.gz").rename(scored / "found/zu\u0308.nii.gz")
    assert [row["dice"] for row in evaluate(scored)[0]] == expected
    (scored / "labelsTr/phantom_001.nii.gz").unlink()
    (scored / "labelsTr/phantom_001.nii.gz").symlink_to("gone")
    with pytest.raises(InputError, match="a link to gone"):
        evaluate(scored)


def test_compare_shows_what_each_model_is(workspace):
    workspace.plan("3dtu", "patch_size=8,16,8", "batch_size=2")
    workspace.train_briefly("nnUNetTrainerExt", "short", num_iterations_per_epoch=3).perform_actual_validation()
    assert re.search(r"nnUNetTrainerExt\W+3DTU\W+short\W+3\W+8×16×8", call("nnunet-ext", "compare", "-d", 1))
    (row,) = rows(workspace.results / "comparison/models.csv")
    assert [row[key] for key in ("network", "plans", "steps", "patch")] == ["3DTU", "short", "3", "8×16×8"]


def test_evaluate_without_a_description_names_the_option(scored):
    with pytest.raises(InputError, match="-djfile"):
        call("nnunet-ext", "evaluate", scored / "labelsTr", scored / "found", "-o", scored / "out")
