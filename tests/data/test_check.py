import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_ext.data.phantoms import write_phantom_dataset
from support.anatomy import store_as
from support.workspace import call, edit_json


@pytest.fixture
def raw(empty_workspace):
    write_phantom_dataset(empty_workspace.raw, 14, 0, shape=(12, 14, 16))
    return empty_workspace.raw


def image(raw, case):
    return raw / "imagesTr" / f"phantom_{case:03d}_0000.nii.gz"


def label(raw, case):
    return raw / "labelsTr" / f"phantom_{case:03d}.nii.gz"


def rewrite(path, voxels=lambda v: v, affine=lambda a: a):
    old = nibabel.load(path)
    nibabel.save(nibabel.Nifti1Image(voxels(old.get_fdata(dtype=np.float32)), affine(old.affine)), path)


def with_corner(value):
    def change(voxels):
        voxels[0, 0, 0] = value
        return voxels

    return change


def failing_check():
    with pytest.raises(SystemExit) as raised:
        call("nnunet-ext", "check", "-d", 1)
    return getattr(raised.value, "output", "") + str(raised.value)


def test_a_sound_dataset_passes(raw):
    assert call("nnunet-ext", "check", "-d", 1) == "Dataset001_Phantoms: 14 cases checked, 0 errors, 0 notes.\n"


def test_every_planted_fault_is_named_in_one_pass(raw):
    label(raw, 0).unlink()
    image(raw, 1).write_bytes(image(raw, 1).read_bytes()[:-400])
    rewrite(image(raw, 2), with_corner(np.nan))
    rewrite(image(raw, 3), with_corner(np.inf))
    rewrite(label(raw, 4), with_corner(7))
    rewrite(label(raw, 5), with_corner(0.5))
    rewrite(image(raw, 6), lambda v: np.stack([v, v], -1))
    rewrite(label(raw, 7), lambda v: v[1:])
    rewrite(label(raw, 8), affine=lambda a: a @ np.diag([1, 1, 2, 1]))
    rewrite(label(raw, 9), affine=lambda a: a @ np.diag([-1, 1, 1, 1]))
    rewrite(label(raw, 10), affine=lambda a: a + 3 * np.eye(4, k=3))
    nibabel.save(
        nibabel.Nifti1Image(nibabel.load(image(raw, 0)).get_fdata(), nibabel.load(image(raw, 0)).affine), image(raw, 11)
    )
    image(raw, 12).rename(raw / "imagesTr" / "phantom_012_0001.nii.gz")
    image(raw, 13).rename(raw / "imagesTr" / "phantom_013.nii.gz")
    lines = failing_check().splitlines()
    causes = [
        "is missing",
        "truncated",
        "1 NaN or inf",
        "1 NaN or inf",
        "undeclared values (7)",
        "non-integer values (0.5)",
    ]
    causes += ["4D", "shape", "spacing", "orientation", "origin", "duplicate of those of phantom_000"]
    causes += ["channel 0000 is missing", "a label but no image"]
    for case, cause in enumerate(causes):
        assert any(line.startswith(f"error: phantom_{case:03d}:") and cause in line for line in lines), cause
    assert any("numTraining is 14, but there are 13" in line for line in lines)
    assert any("phantom_013.nii.gz: its name lacks" in line for line in lines)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"labels": {"0": "background", "1": "organ"}}, "labels does not map"),
        ({"labels": {"background": 0, "a": 1, "b": 2, "c": 5}}, "not consecutive"),
        ({"labels": {"air": 0, "a": 1, "b": 2}}, "Background label not declared"),
        ({"labels": {"background": 0, "a": [1, 2], "b": 2}}, "regions_class_order"),
        ({"labels": {"background": 0, "ignore": 1, "b": 2}}, "ignore label"),
        ({"channel_names": ["MR"]}, "channel_names does not map"),
        ({"channel_names": {"1": "MR"}}, "numbered 1"),
        ({"channel_names": {"0": "MR", "1": "CT"}}, "channel 0001 is missing"),
        ({"file_ending": ".dcm"}, "no reader"),
        ({"file_ending": ".nrrd"}, "no file named CASE_0000.nrrd"),
        ({"dataset": ["a"]}, "dataset does not map"),
    ],
)
def test_a_wrong_description_is_named(raw, change, cause):
    edit_json(raw / "dataset.json", lambda content: content.update(change))
    assert cause in failing_check()


def test_a_description_that_is_not_json_is_named(raw):
    (raw / "dataset.json").write_text("{'labels': 1,}")
    assert "dataset.json is not valid JSON" in failing_check()


def test_a_scan_annotated_twice_is_a_note_and_a_plain_copy_an_error(raw):
    shutil.copy(image(raw, 0), image(raw, 1))
    shutil.copy(label(raw, 0), label(raw, 1))
    assert "error: phantom_001: its images are a duplicate" in failing_check()
    rewrite(label(raw, 1), with_corner(1))
    assert "note: phantom_001: its images are a duplicate" in call("nnunet-ext", "check", "-d", 1)


def test_names_that_look_like_repeat_scans_get_a_note(raw):
    for case, name in ((0, "p1_frame01"), (1, "p1_frame12")):
        image(raw, case).rename(raw / "imagesTr" / f"{name}_0000.nii.gz")
        label(raw, case).rename(raw / "labelsTr" / f"{name}.nii.gz")
    assert "repeat scans of one patient (p1_frame01 + p1_frame12)" in call("nnunet-ext", "check", "-d", 1)


def test_other_file_formats_are_checked_too(raw):
    for path in list(raw.glob("*Tr/*")):
        sitk.WriteImage(sitk.ReadImage(path), str(path).replace(".nii.gz", ".mha"))
        path.unlink()
    edit_json(raw / "dataset.json", lambda content: content.update(file_ending=".mha"))
    assert "0 errors" in call("nnunet-ext", "check", "-d", 1)
    cut = raw / "imagesTr" / "phantom_003_0000.mha"
    cut.write_bytes(cut.read_bytes()[:-400])
    assert "phantom_003: image phantom_003_0000.mha is truncated" in failing_check()


def test_cases_that_are_well_formed_but_plainly_wrong_are_errors(raw):
    def pet(case):
        return raw / "imagesTr" / f"phantom_{case:03d}_0001.nii.gz"

    edit_json(raw / "dataset.json", lambda content: content.update(channel_names={"0": "CT", "1": "PET"}))
    for case in range(14):
        shutil.copy(image(raw, case), pet(case))
        rewrite(pet(case), lambda v: (v / 100) ** 2)
        rewrite(image(raw, case), lambda v: 3 * v - 900)
    assert "0 errors, 0 notes" in call("nnunet-ext", "check", "-d", 1)

    rewrite(pet(0), np.zeros_like)
    shutil.copy(image(raw, 1), pet(1))
    image(raw, 2).rename(raw / "swap")
    pet(2).rename(image(raw, 2))
    (raw / "swap").rename(pet(2))
    rewrite(pet(3), lambda v: 5000 * v)
    for path in (image(raw, 4), pet(4), label(raw, 4)):
        rewrite(path, affine=lambda a: a @ np.diag([0.001, 0.001, 0.001, 1]))
    rewrite(label(raw, 5), lambda v: (v == 0).astype(np.uint8))
    rewrite(label(raw, 6), lambda v: v * (np.arange(12) % 2).astype(np.float32))
    (raw / "imagesTs").mkdir()
    for channel, path in enumerate([image(raw, 7), pet(7)]):
        store_as(path, "RAS", raw / f"imagesTs/test_{channel:04d}.nii.gz")
    image(raw, 8).unlink()
    image(raw, 8).symlink_to("gone")
    causes = ["channel 1 is blank", "hold the same image", "seem swapped", "other units", "far too small", "inverted"]
    causes += ["only one slice in 2", "also in imagesTs, as test", "a link to gone"]
    lines = failing_check().splitlines()
    for case, cause in enumerate(causes):
        assert any(line.startswith(f"error: phantom_{case:03d}:") and cause in line for line in lines), cause
    assert not [line for line in lines if any(f"phantom_{case:03d}" in line for case in range(9, 14))]


def test_slices_left_to_the_ignore_label_are_no_fault(raw):
    edit_json(raw / "dataset.json", lambda content: content["labels"].update(ignore=3))
    rewrite(label(raw, 0), lambda v: np.where(np.arange(12) % 3 == 1, v, 3))
    assert "0 errors, 0 notes" in call("nnunet-ext", "check", "-d", 1)


def test_the_hidden_files_of_macos_are_no_cases(raw):
    for path in (image(raw, 0), label(raw, 0)):
        path.with_name(f"._{path.name}").write_text("attributes")
    assert "14 cases checked, 0 errors, 1 notes" in call("nnunet-ext", "check", "-d", 1)
    with pytest.raises(SystemExit, match=r"would take .*\._phantom_000_0000"):
        call("nnunet-ext", "plan", "-d", 1, "--network", "unet")
