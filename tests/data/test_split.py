import json
import shutil
from collections import Counter

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ext.core.errors import InputError
from nnunet_ext.data.balanced_folds import balanced_folds, balanced_share
from nnunet_ext.data.default_split import ensure_split
from nnunet_ext.data.patients import patients_from_names, patients_from_table
from nnunet_ext.data.phantoms import write_phantom_dataset
from nnunet_ext.data.split import PUBLISHED
from nnunet_ext.store.preprocessed import PreprocessedData
from nnunet_ext.store.split_file import held_out_cases
from support.results import rows
from support.workspace import call, edit_foreground_samples, edit_json

CASES = ["a_1", "a_2", "007"]
CLEAN = "case,patient\na_1,Müller\na_2,Müller\n007,8\n"


def split(workspace, *arguments):
    call("nnunet-ext", "split", "-d", 1, *arguments)
    return json.loads((workspace.preprocessed / "splits_final.json").read_text())


def write_stand_ins(workspace, names):
    write_phantom_dataset(workspace.raw, 1, 0, shape=(4, 4, 4))
    for path in list(workspace.raw.glob("*Tr/*")):
        path.unlink()
    for index, name in enumerate(names):
        for path, value in ((f"imagesTr/{name}_0000", index), (f"labelsTr/{name}", 1)):
            nibabel.save(
                nibabel.Nifti1Image(np.full((2, 2, 2), value, np.int16), np.eye(4)), workspace.raw / f"{path}.nii.gz"
            )
    edit_json(workspace.raw / "dataset.json", lambda content: content.update(numTraining=len(names)))


@given(scans=st.lists(st.integers(1, 4), min_size=5, max_size=60), seed=st.integers(0, 99), data=st.data())
def test_folds_keep_patients_whole_are_even_and_ignore_order_and_names(scans, seed, data):
    patients = {f"p{p}_{scan}": f"p{p}" for p, count in enumerate(scans) for scan in range(count)}
    classes = {case: data.draw(st.sets(st.integers(1, 3))) for case in patients}
    folds = balanced_folds(patients, classes, 5, seed)
    assert sorted(case for fold in folds for case in fold) == sorted(patients)
    assert sum(len({patients[case] for case in fold}) for fold in folds) == len(scans)
    assert min(map(len, folds)) > 0
    assert max(map(len, folds)) - min(map(len, folds)) <= max(scans)
    renamed = {case: patients[case][::-1] for case in reversed(patients)}
    assert balanced_folds(renamed, classes, 5, seed) == folds


@given(seed=st.integers(0, 999))
def test_rare_classes_reach_every_fold(seed):
    cases = [f"c{i}" for i in range(40)]
    classes = {case: {1} | ({2} if i < 5 else set()) | ({3} if 3 <= i < 13 else set()) for i, case in enumerate(cases)}
    for fold in balanced_folds({case: case for case in cases}, classes, 5, seed):
        assert Counter(label for case in fold for label in classes[case]) == {1: 8, 2: 1, 3: 2}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace(",", ";"), "cp1252"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        ("Our cohort, 2024\n\n" + CLEAN.replace("\n", "\n,\n"), "utf-8"),
        (
            'sep=;\nAge; PATIENT ;Case\n1;"müller";A_2.nii.gz\n2;8.0;7\n3;Müller ;a_1_0000.nii.gz\n4;9;test_case',
            "utf-8",
        ),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    assert patients_from_table(tmp_path / "t.csv", CASES, ".nii.gz") == {"a_1": "müller", "a_2": "müller", "007": "8"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header row"),
        ("scan,subject\na_1,1", "no header row"),
        ("case,patient\na_1,1\na_2,1", "no row for 007"),
        (CLEAN + "a_1,other", "line 5: a_1 is listed under both"),
        (CLEAN.replace(",8", ","), "line 4: 007 has no patient"),
        ("case,patient,Patient\n", "two columns"),
    ],
)
def test_an_unclear_table_is_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        patients_from_table(tmp_path / "t.csv", CASES, ".nii.gz")


def test_a_table_and_a_pattern_give_the_same_folds(empty_workspace, tmp_path):
    names = [f"p{patient}_t{scan}" for patient in range(10) for scan in range(2)]
    write_stand_ins(empty_workspace, names)
    (tmp_path / "t.csv").write_text("case,patient\n" + "".join(f"{name},id{name[1]}\n" for name in reversed(names)))
    folds = split(empty_workspace, "--groups", tmp_path / "t.csv")
    assert (
        folds
        == split(empty_workspace, "--group-by", r"p(\d+)")
        != split(empty_workspace, "--group-by", r"p\d", "--seed", 1)
    )
    for fold in folds:
        assert (len(fold["train"]), len(fold["val"])) == (16, 4)
        assert not {case[:2] for case in fold["train"]} & {case[:2] for case in fold["val"]}
    (backup,) = empty_workspace.preprocessed.glob("*.bak")
    assert json.loads(backup.read_text()) == folds


def test_one_scan_under_two_patients_stays_in_one_fold(empty_workspace):
    write_stand_ins(empty_workspace, [f"p{patient}" for patient in range(6)])
    shutil.copy(*(empty_workspace.raw / "imagesTr" / f"p{patient}_0000.nii.gz" for patient in (1, 4)))
    assert ["p1", "p4"] in [fold["val"] for fold in split(empty_workspace, "--group-by", ".+")]


@pytest.mark.parametrize(
    ("name", "sizes"), [("acdc", [20]), ("synapse", [3, 3, 4, 4, 4]), ("msd_brats", [73]), ("covid20", [4] * 5)]
)
def test_published_test_sets_stay_out_of_every_fold(empty_workspace, tmp_path, name, sizes):
    lists = json.loads(PUBLISHED.read_text())[name]
    write_stand_ins(empty_workspace, [case for cases in lists.get("val_folds", lists.values()) for case in cases])
    folds = split(empty_workspace, "--published", name, "--test-dir", tmp_path / "test")
    assert sorted(len(fold["val"]) for fold in folds) == sizes
    assert not {case for fold in folds for case in fold["train"] + fold["val"]} & set(lists.get("test", []))
    assert {path.name[:-7] for path in tmp_path.glob("test/labels/*")} == set(lists.get("test", []))
    if name == "covid20":
        assert [fold["val"] for fold in folds] == lists["val_folds"]
        assert "radiopaedia_10_85902_3" in call("nnunet-ext", "split", "-d", 1, "--published", name)


def test_fold_all_leaves_out_held_out_cases(workspace):
    (workspace.preprocessed / "splits_final.json").write_text('[{"train": ["phantom_000"], "val": ["phantom_001"]}]')
    (workspace.preprocessed / "splits_record.json").write_text('{"held_out": ["phantom_001", "phantom_005"]}')
    training, _ = workspace.trainer("nnUNetTrainerExt", fold="all").do_split()
    assert sorted(training) == [f"phantom_00{i}" for i in range(5)]
    with pytest.raises(InputError, match="would train on the split's test cases"):
        call("nnunet-ext", "crossval", "-d", 1, "-c", "3d_fullres", "-tr", "nnUNetTrainer", "-f", "all")


def test_a_split_that_trained_folds_depend_on_stays(workspace):
    folds = split(workspace, "--group-by", ".+", "--folds", 3)
    with pytest.raises(InputError, match="no fold 3"):
        workspace.trainer("nnUNetTrainer3DTU", fold=3)
    workspace.train_briefly("nnUNetTrainer3DTU")
    with pytest.raises(InputError, match="were trained on the present split"):
        split(workspace, "--group-by", ".+")
    assert split(workspace, "--group-by", ".+", "--folds", 3) == folds


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give one of"),
        (["--group-by", "("], "not a regular expression"),
        (["--group-by", "patient"], "finds no patient in phantom_000"),
        (["--group-by", "phantom"], "1 patients cannot fill 5 folds"),
        (["--published", "kits"], "takes acdc, synapse"),
        (["--published", "acdc"], "lacks patient001_frame01"),
        (["--groups", "nowhere.csv"], "no such file"),
    ],
)
def test_a_mistake_writes_no_split(workspace, arguments, message):
    with pytest.raises(InputError, match=message):
        split(workspace, *arguments)
    assert not list(workspace.preprocessed.glob("splits*"))


def test_a_name_in_two_unicode_forms_is_one_patient(tmp_path):
    (tmp_path / "table.csv").write_text("case,patient\na,M\u00fcller\nb,Mu\u0308ller\n", encoding="utf-8")
    assert len(set(patients_from_table(tmp_path / "table.csv", ["a", "b"], ".nii.gz").values())) == 1
    assert len(set(patients_from_names(r"^[^_]+", ["M\u00fcller_1", "Mu\u0308ller_2"]).values())) == 1


@given(scans=st.lists(st.integers(1, 3), min_size=20, max_size=80), share=st.floats(0.05, 0.5))
def test_a_share_is_of_whole_patients_and_about_the_size_asked_for(scans, share):
    patients = {f"p{p}_{scan}": f"p{p}" for p, count in enumerate(scans) for scan in range(count)}
    tested = balanced_share(patients, {case: {1, 1 + (case == "p0_0")} for case in patients}, share, 0)
    assert not {patients[case] for case in tested} & {patients[case] for case in patients.keys() - {*tested}}
    assert len(tested) / len(patients) == pytest.approx(share, abs=0.1)


def test_a_test_share_is_held_out_and_copied_with_its_patients_and_sites(empty_workspace, tmp_path):
    names = [f"p{patient}_{scan}" for patient in range(10) for scan in range(2)]
    write_stand_ins(empty_workspace, names)
    (tmp_path / "table.csv").write_text("\n".join(["case,patient,site", *(f"{n},{n[:2]},Oslo" for n in names)]))
    options = "--groups", tmp_path / "table.csv", "--test-share", 0.2
    folds = split(empty_workspace, *options)
    assert split(empty_workspace, *options, "--test-dir", tmp_path / "test") == folds
    tested = rows(tmp_path / "test/patients.csv")
    assert (len(tested), len({row["patient"] for row in tested}), tested[0]["site"]) == (4, 2, "Oslo")
    assert {*folds[0]["train"], *folds[0]["val"]} == {*names} - {row["case"] for row in tested}
    assert len(list((tmp_path / "test").glob("*/*.nii.gz"))) == 8
    split(empty_workspace, *options[:2], "--folds", 3)
    assert held_out_cases(empty_workspace.dataset) == {row["case"] for row in tested}
    split(empty_workspace, *options[:3], 0)
    assert not held_out_cases(empty_workspace.dataset)


def test_a_test_set_stays_out_when_the_split_is_made_again_for_new_cases(workspace):
    split(workspace, "--group-by", r"phantom_\d+", "--test-share", 0.17, "--folds", 2)
    (tested,) = held_out_cases(workspace.dataset)
    folder = workspace.preprocessed / "nnUNetPlans_3d_fullres"
    edit_foreground_samples(workspace, dict)
    for source, target in (
        (tested, f"{tested}b"),
        ("phantom_000" if tested[-1] != "0" else "phantom_001", "phantom_9"),
    ):
        for path in list(folder.glob(f"{source}[._]*")):
            shutil.copy(path, folder / path.name.replace(source, target))
    first, _ = ensure_split(PreprocessedData(workspace.plans("nnUNetPlans"), "3d_fullres"), print)
    assert "phantom_9" in first["train"] + first["val"]
    assert held_out_cases(workspace.dataset) == {tested, f"{tested}b"}
