"""Each product knows what it was made from."""

import json
import os
import shutil

import pytest
import SimpleITK as sitk

from nnunet_ext.compat.preprocessed_files import iterate_case_records
from nnunet_ext.compat.release import IS_NNUNET_2_8
from nnunet_ext.core.errors import InputError
from nnunet_ext.crossval.jobs import plan_jobs
from nnunet_ext.data.default_split import ensure_split
from nnunet_ext.data.patients import patients_from_names, repeat_scan_pattern
from nnunet_ext.store.preprocessed import PreprocessedData
from nnunet_ext.store.staleness import why_stale
from support.anatomy import store_as
from support.marks import needs_nnunet_2_8
from support.models import read
from support.workspace import DATASET, SHORT, call, edit_foreground_samples, edit_json

TRAINER, LABEL, IMAGE = "nnUNetTrainer3DTU", "labelsTr/phantom_002.nii.gz", "imagesTr/phantom_002_0000.nii.gz"


def data_of(workspace, plans="nnUNetPlans"):
    return PreprocessedData(workspace.plans(plans), "3d_fullres")


def edit_voxel(path):
    """As when a corrected file is copied in with its own, earlier time."""
    image = sitk.ReadImage(path)
    image[0, 0, 0] = 1
    sitk.WriteImage(image, path)
    os.utime(path, (0, 0))


def mirror_header(path):
    image = sitk.ReadImage(path)
    image.SetDirection((-1, 0, 0, 0, 1, 0, 0, 0, 1))
    sitk.WriteImage(image, path)


def add_case(raw):
    shutil.copy(raw / "imagesTs/phantom_006_0000.nii.gz", raw / "imagesTr")
    shutil.copy(raw / "labelsTs/phantom_006.nii.gz", raw / "labelsTr")


@pytest.mark.parametrize("was_checked_before", [False, True])
@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda raw: edit_voxel(raw / LABEL), "of phantom_002 changed"),
        (lambda raw: edit_voxel(raw / IMAGE), "of phantom_002 changed"),
        (lambda raw: [mirror_header(raw / name) for name in (LABEL, IMAGE)], "of phantom_002 changed"),
        # The default reader of nnU-Net 2.9 gives the same voxels for this edit.
        pytest.param(
            lambda raw: [store_as(raw / name, "RAS") for name in (LABEL, IMAGE)],
            "of phantom_002 changed",
            marks=needs_nnunet_2_8,
        ),
        (add_case, "gained phantom_006"),
        (lambda raw: (raw / IMAGE).unlink(), "lost phantom_002"),
        (lambda raw: edit_json(raw / "dataset.json", lambda d: d["labels"].update(organ=2, lesion=1)), "labels in"),
    ],
)
def test_an_edit_of_the_raw_data_stops_crossval_and_a_new_fold(workspace, edit, cause, was_checked_before):
    assert not was_checked_before or why_stale(data_of(workspace)) is None
    edit(workspace.raw)
    with pytest.raises(InputError, match=f"{cause}.*nnUNetv2_plan_and_preprocess -d 1 --clean"):
        plan_jobs(DATASET, [("nnUNetTrainer", "nnUNetPlans")], "3d_fullres", [], [])
    with pytest.raises(InputError, match=cause):
        workspace.train_briefly(TRAINER)


def test_files_that_were_only_copied_or_saved_again_or_are_absent_change_nothing(workspace):
    sitk.WriteImage(sitk.Cast(sitk.ReadImage(workspace.raw / LABEL), sitk.sitkFloat32), workspace.raw / LABEL)
    assert why_stale(data_of(workspace)) is None
    shutil.rmtree(workspace.raw)
    assert why_stale(data_of(workspace)) is None


def test_planning_again_takes_in_corrected_labels_and_new_cases_but_no_model_mixes_them_with_the_old(workspace):
    workspace.plan("3dtu", *SHORT)
    model = workspace.train_briefly(TRAINER, "short").model_folder
    edit_voxel(workspace.raw / LABEL)
    add_case(workspace.raw)
    with pytest.raises(InputError, match="have results"):
        workspace.plan("3dtu", *SHORT)
    workspace.plan("3dtu", *SHORT, name="corrected")
    assert read(workspace.preprocessed / "gt_segmentations/phantom_002.nii.gz")[0, 0, 0] == 1
    new = data_of(workspace, "corrected")
    ((_, locations),) = iterate_case_records(new.folder, ["phantom_002"])
    # The file is in LPS, which the default reader of nnU-Net 2.9 flips along two axes.
    assert ([0, 0, 0] if IS_NNUNET_2_8 else [0, 23, 15]) in locations[1].tolist()
    with pytest.raises(InputError, match=r"lacks phantom_006\. Move the trained models"):
        ensure_split(new, print)

    shutil.rmtree(old := data_of(workspace).folder)
    shutil.copytree(new.folder, old)
    with pytest.raises(InputError, match="folds of different data must not be mixed"):
        workspace.trainer(TRAINER, "short", fold=1)
    shutil.rmtree(model.path)
    assert sum("phantom_006" in fold["val"] for fold in ensure_split(new, print)) == 1


def test_a_case_added_after_a_split_by_table_is_not_left_out(workspace, tmp_path):
    rows = [f"phantom_{case:03d},{case}" for case in range(6)]
    (tmp_path / "table.csv").write_text("\n".join(["case,patient", *rows]))
    call("nnunet-ext", "split", "-d", 1, "--groups", tmp_path / "table.csv")
    for path in list(data_of(workspace).folder.glob("phantom_000*")):
        shutil.copy(path, path.with_name(path.name.replace("phantom_000", "new")))
    with pytest.raises(InputError, match=r"lacks new\. Run `nnunet-ext split"):
        ensure_split(data_of(workspace), print)


@pytest.mark.parametrize(
    ("template", "is_grouped"),
    [
        ("patient{p:03d}_frame{s:02d}", True),
        ("sub-{p}_ses-{s}_T1w", True),
        ("BraTS-GLI-{p:05d}-{s:03d}", True),
        ("site1_{p}_{s}", True),
        ("case{p}{letter}", True),
        ("hippocampus_{p}{s}", False),
        ("BraTS2021_{p}{s}", False),
        ("site{s}_{p}{s}", False),
    ],
)
def test_names_show_repeat_scans(template, is_grouped):
    truth = {template.format(p=p, s=s, letter="ab"[s]): p for p in range(1, 14) for s in range(2)}
    pattern = repeat_scan_pattern(list(truth))
    assert bool(pattern) == is_grouped
    if pattern:
        found = patients_from_names(pattern, list(truth))
        assert len({(found[case], truth[case]) for case in truth}) == len(set(found.values())) == 13


def test_the_first_fold_keeps_each_patient_on_one_side_and_says_so(workspace):
    shutil.rmtree(workspace.raw)
    edit_foreground_samples(workspace, dict)
    for path in list(data_of(workspace).folder.glob("*.*")):
        for frame in ("frame01", "frame12"):
            shutil.copy(path, path.with_name(f"patient{path.name[8:11]}_{frame}{path.name[11:]}"))
        path.unlink()
    trainer = workspace.train_briefly(TRAINER)
    assert "keeps each of 6 patients in one fold" in next(trainer.model_folder.path.glob("*/*log*")).read_text()
    for fold in json.loads((workspace.preprocessed / "splits_final.json").read_text()):
        assert fold["val"] and not {case[:10] for case in fold["train"]} & {case[:10] for case in fold["val"]}


def test_plans_of_nnunet_2_0_train_every_fold_and_resume(workspace):
    def make_old(plans):
        configuration = plans["configurations"]["3d_fullres"]
        network = configuration.pop("architecture")["arch_kwargs"]
        configuration |= {"UNet_class_name": "PlainConvUNet", "UNet_base_num_features": 4, "unet_max_num_features": 8}
        configuration |= {"n_conv_per_stage_encoder": network["n_conv_per_stage"], "num_pool_per_axis": [2, 2, 2]}
        configuration |= {"n_conv_per_stage_decoder": network["n_conv_per_stage_decoder"]}
        configuration |= {"pool_op_kernel_sizes": network["strides"], "conv_kernel_sizes": network["kernel_sizes"]}

    edit_json(workspace.preprocessed / "nnUNetPlans.json", make_old)
    for trainer in (TRAINER, "nnUNetTrainerExt"):
        workspace.train_briefly(trainer)
        assert workspace.train_briefly(trainer, fold=1).current_epoch == 1
        assert plan_jobs(DATASET, [(trainer, "nnUNetPlans")], "3d_fullres", [], [])
