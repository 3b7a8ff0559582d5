import re
import shlex
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnunet_ext.core.errors import InputError
from nnunet_ext.data.phantoms import make_phantom
from nnunet_ext.evaluation.review.label_faults import LabelledCase
from nnunet_ext.evaluation.review.ranking import judge
from nnunet_ext.scans.geometry import Geometry
from support.models import write_model, write_scan
from support.results import add_run, rewrite, rows
from support.workspace import call, edit_json

SHAPE, NAMES = (20, 28, 24), {1: "organ", 2: "lesion"}
GRID = Geometry(SHAPE, np.diag([2.0, 1, 1, 1]))


def without_slices(labels):
    labels[8:10] = 0
    return labels


FAULTS = {
    "shifted": lambda labels: np.roll(labels, 3, 1),
    "swapped": lambda labels: np.array([0, 2, 1], "u1")[labels],
    "structure missing": lambda labels: labels * (labels != 2),
    "slices missing": without_slices,
}


def examine(labels, prediction, ignore_label=None):
    return LabelledCase(labels, prediction, GRID, ignore_label).examine(NAMES)


def noisy(labels, rng):
    return labels * (rng.random(labels.shape) > 0.1)


@pytest.fixture(scope="module")
def sound_cases():
    rng = np.random.default_rng(0)
    truths = [make_phantom(rng, SHAPE)[1] for _ in range(8)]
    return {str(n): examine(truth, noisy(truth, rng)) for n, truth in enumerate(truths)}


@settings(max_examples=16)
@given(seed=st.integers(0, 99), cause=st.sampled_from(list(FAULTS)))
def test_a_fault_stands_out_and_is_named(sound_cases, seed, cause):
    rng = np.random.default_rng(seed)
    truth = make_phantom(rng, SHAPE)[1]
    verdicts = judge({**sound_cases, "new": examine(FAULTS[cause](truth.copy()), noisy(truth, rng))})
    new = verdicts.pop("new")
    assert (new.sign.cause, new.suspicion > 3) == (cause, True)
    voxel = tuple(LabelledCase(FAULTS[cause](truth.copy()), truth, GRID, None).place(new.sign))
    assert cause == "shifted" or FAULTS[cause](truth.copy())[voxel] != truth[voxel]
    assert max(verdict.suspicion for verdict in verdicts.values()) < 1


def test_mirrored_labels_a_poor_prediction_and_ignored_slices_are_told_apart(sound_cases):
    truth = np.zeros(SHAPE, "u1")
    truth[4:16, 4:20, 2:8], truth[8:12, 8:12, 4:6] = 1, 2
    truth[4:16, 4:8, 8:20] = 1
    poor, partly = truth * (np.indices(SHAPE).sum(0) % 3 == 0), truth.copy()
    partly[8:12] = 3
    pairs = {
        "mirrored": (truth[..., ::-1], truth),
        "poor": (truth, poor),
        "partly": (partly, truth),
        "empty": (0 * truth,) * 2,
    }
    verdicts = judge(sound_cases | {case: examine(*pair, ignore_label=3) for case, pair in pairs.items()})
    assert verdicts["mirrored"].sign.detail == "the labels fit better as their mirror image"
    assert (verdicts["poor"].sign.cause, verdicts["poor"].suspicion > 3) == ("hard", True)
    assert verdicts["partly"].suspicion == verdicts["empty"].suspicion == 0


def test_review_ranks_the_raw_labels_as_they_are_now(workspace, tmp_path):
    add_run(workspace, "unet", 0)
    add_run(workspace, "3dtu", 0, folds=((0, 1, 2),))
    review = "nnunet-ext", "review", "-d", 1, "-o", tmp_path / "out", "--top", 2
    faulty = workspace.raw / "labelsTr/phantom_004.nii.gz"
    sound = faulty.read_bytes()
    rewrite(faulty, faulty, FAULTS["shifted"])
    assert "1 of 6 cases stand out" in call(*review)
    first, *others = rows(tmp_path / "out/review.csv")
    assert (first["case"], first["cause"]) == ("phantom_004", "shifted")
    assert first["detail"] == "the labels fit best 3 mm from where they are"
    assert [row["cause"] for row in others] == [""] * 5
    assert len(re.findall(r'<img src="data:image/jpeg', (tmp_path / "out/review.html").read_text())) == 2 * 3

    faulty.write_bytes(sound)
    assert "0 of 6 cases stand out" in call(*review)

    table = tmp_path / "out/review.csv"
    table.write_text(annotated := table.read_text().replace("dice", "dice,checked by", 1))
    with pytest.raises(InputError, match=r"would replace review\.csv"):
        call(*review)
    assert table.read_text() == annotated
    edit_json(workspace.raw / "dataset.json", lambda d: d.update(labels={"background": 0, "lesion": 1, "organ": 2}))
    with pytest.raises(InputError, match=r"trained before dataset\.json changed"):
        call(*review)


def test_review_of_predictions_shows_only_the_scans_that_they_were_made_from(workspace, tmp_path):
    model, scans, found = write_model(workspace, tmp_path, folds=(0, 1)), tmp_path / "scans", tmp_path / "found"
    for case, rows_ in (("a", 20), ("<b>", 24)):
        write_scan(scans / f"{case}_0000.nii.gz", (8, rows_, 16))
    printed = call("nnunet-ext", "predict", "-i", scans, "-o", found, "-m", model, "--disable_tta")
    assert re.search(r"Look at 2 of the 2 cases.*\n  (a|<b>): \w+ has an agreement of only 0\.\d\d", printed)

    call(*shlex.split(re.search("`(.+)`", printed)[1]))
    assert (found / "review/review.html").exists()

    def review(*options):
        call("nnunet-ext", "review", "-i", found, "-o", found, *options)
        return (found / "review.html").read_text()

    page = review()
    assert "not shown" not in page
    assert "<b>" not in page
    agreements = [float(row["agreement"]) for row in rows(found / "review.csv")]
    assert agreements == sorted(agreements)
    moved = shutil.move(scans, tmp_path / "moved")
    assert review().count("name them with --images") == 2
    write_scan(moved / "a_0000.nii.gz", (8, 20, 16), (1, 1, 1))
    page = review("--images", moved)
    assert page.count("not shown") == page.count("it has changed since it was predicted") == 1
    with pytest.raises(InputError, match="no predictions with a trust score"):
        call("nnunet-ext", "review", "-i", moved, "-o", found)
