"""What `evaluate` reports of a test set."""

import json
import re
import shutil

import numpy as np
import pytest

from nnunet_ext.core.errors import InputError
from nnunet_ext.data.phantoms import write_phantom_dataset
from support.results import rewrite, rows
from support.workspace import call, edit_json

CASES = [f"phantom_{number:03d}" for number in range(9)]
VOXEL_ML = 0.006


def with_false_lesion(labels):
    labels[0, :2, :2] = 2
    return labels


@pytest.fixture
def study(tmp_path):
    """`exact` is the truth. `worse` is shifted more from case to case, and its best case has a false lesion."""
    write_phantom_dataset(tmp_path, len(CASES), 0, shape=(12, 24, 20), spacing=(4, 1, 1.5))
    shutil.copytree(tmp_path / "labelsTr", tmp_path / "exact")
    for number, case in enumerate(CASES):
        change = (lambda x, rows=number // 2: np.roll(x, rows, 1)) if number else with_false_lesion
        rewrite(tmp_path / f"labelsTr/{case}.nii.gz", tmp_path / f"worse/{case}.nii.gz", change)
    return tmp_path


def evaluate(study, *arguments, output="out"):
    folders = [study / name if name in ("exact", "worse") else name for name in arguments]
    options = "-djfile", study / "dataset.json", "-o", study / output
    return call("nnunet-ext", "evaluate", study / "labelsTr", *folders, *options).splitlines()


def test_false_lesions_volumes_and_the_worst_cases_are_shown(study):
    assert re.fullmatch(r"Dice is 0\.\d+ \(0\.\d+ to 0\.\d+\) on 9 cases\.", evaluate(study, "worse")[-1])
    organ, lesion, _ = rows(study / "out/labels.csv")
    first = rows(study / "out/metrics.csv")[1]
    assert (first["lesions_found"], first["lesions_false"], first["false_volume"]) == ("1", "1", "24.0")
    differences = [4 * VOXEL_ML, *[0] * 8]
    reach = 1.96 * np.std(differences, ddof=1)
    limits = [float(lesion[f"volume_{name}_ml"]) for name in ("lower_limit", "bias", "upper_limit")]
    assert limits == pytest.approx(np.mean(differences) + np.array([-reach, 0, reach]))
    assert (organ["lesions_found"], organ["lesions_missed"], organ["volume_bias_ml"]) == ("9", "0", "0.0")
    assert float(organ["lesion_f1"]) == 18 / (18 + int(organ["lesions_false"]))
    page = (study / "out/report.html").read_text()
    assert sorted(re.findall(r"<figcaption>Among the worst: (\w+)", page)) == CASES[4:]
    assert re.findall(r"<figcaption>Among the largest false lesions: (\w+)", page) == CASES[:1]
    assert "Bland-Altman" in page
    assert "not shown" not in page

    evaluate(study, "worse", "--min-lesion-size", 25)
    assert rows(study / "out/metrics.csv")[1]["lesions_false"] == "0"


def test_folders_are_tested_against_the_first_by_patient_and_reported_by_site(study):
    sites = ["=Oslo", "=oslo ", "=Oslo", "<b>Bonn", "<b>Bonn", "<b>Bonn", "<b>Bonn", "", "n/a"]
    lines = [
        f"{case}.nii.gz;{number // 3};{site}" for number, (case, site) in enumerate(zip(CASES, sites, strict=True))
    ]
    assert evaluate(study, "worse", "exact")[-1].startswith("Use exact: ")
    assert not (study / "out/sites.csv").exists()

    (study / "patients.csv").write_text("\n".join(["Our study", "Case;Patient;Site", *lines]))
    assert evaluate(study, "worse", "exact")[-1] == "These 9 cases cannot tell exact apart from worse."
    by_site = rows(study / "out/sites.csv")
    counts = [(row["site"], row["cases"], row["patients"]) for row in by_site[:3]]
    assert counts == [("(no site)", "2", "1"), ("<b>Bonn", "4", "2"), ("'=Oslo", "3", "1")]
    dice = [float(row["dice"]) for row in rows(study / "out/metrics.csv") if row["model"] == "worse"]
    assert [float(row["dice"]) for row in by_site[2:4]] == pytest.approx([np.mean(dice[:6]), 1])
    assert "<b>" not in (study / "out/report.html").read_text()
    assert json.loads((study / "out/metrics_summary.json").read_text())["other_models"]["exact"]["miou"] == 1


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.csv", "value,name,colour\n1,organ,red\n"),
        ("report.html", "<p>My own</p>"),
        ("models.tex", "My chapter"),
    ],
)
def test_a_file_of_the_users_is_not_replaced(study, name, content):
    (study / name).write_text(content)
    with pytest.raises(InputError, match=f"would replace {name}"):
        evaluate(study, "exact", output=".")
    assert (study / name).read_text() == content
    assert not (study / "metrics.csv").exists()


def test_a_test_set_without_any_structure_and_a_table_about_other_cases_stop_nothing(study, caplog):
    for path in (*(study / "labelsTr").iterdir(), *(study / "exact").iterdir()):
        rewrite(path, path, np.zeros_like)
    (study / "patients.csv").write_text("case,patient\nother,1\n")
    assert evaluate(study, "exact")[-1] == "Neither the references nor the predictions of exact hold any structure."
    assert rows(study / "out/labels.csv")[-1]["absent"] == "18"
    assert "has no row for phantom_000" in caplog.text


def test_slips_are_named(study):
    (study / "few.csv").write_text("case,site\nphantom_000,A\n")
    for arguments, message in [
        (["exact", "exact"], "named twice"),
        (["exact", "--groups", study / "few.csv"], "no row for phantom_001"),
        (["exact", "--images", study / "nowhere"], "nowhere does not exist"),
        (["exact", "--min-lesion-size", -1], "from 0 up"),
    ]:
        with pytest.raises(InputError, match=message):
            evaluate(study, *arguments)
    edit_json(
        shutil.copy(study / "dataset.json", study / "worse/dataset.json"),
        lambda d: d["labels"].update(organ=2, lesion=1),
    )
    with pytest.raises(InputError, match="label organ 2 -> 1"):
        evaluate(study, "exact", "worse")
    assert not (study / "out").exists()
