"""Predicting from scans as they arrive, to what a clinic can open, with a model that was passed on."""

import csv
import json
import zipfile

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import torch

from nnunet_ext.core.errors import InputError
from nnunet_ext.inference import Predictor
from nnunet_ext.inference.postprocessing import Postprocessing
from nnunet_ext.scans.inputs import find_inputs
from nnunet_ext.store.fold_folder import FINAL
from support.dicom import FLIPPED, Scanned, ramp
from support.models import predict_with_stock, read, write_model, write_scan
from support.workspace import call, edit_json, load_checkpoint

TWO_CHANNELS = {
    "dataset": {"channel_names": {"0": "CT", "1": "PET"}},
    "plans": {"foreground_intensity_properties_per_channel": {"0": {}, "1": {}}},
    "normalization_schemes": ["ZScoreNormalization"] * 2,
    "use_mask_for_norm": [False] * 2,
}
SMALL = {"shape": (8, 16, 12), "spacing": (1.5, 1, 1.25)}


def scan(folder, frame="1.2.3"):
    def body(points):
        return ramp(points) + 300 * np.sin(points).sum(-1)

    Scanned(folder, "PT", shape=(6, 9, 9), spacing=(2, 2, 2), frame=frame).write()
    return Scanned(folder, axes=FLIPPED, body=body, frame=frame, **SMALL).write()


def predict(model, source, target, *options):
    return call("nnunet-ext", "predict", "-i", source, "-o", target, "-m", model, "-device", "cpu", *options)


def table(folder):
    return list(csv.DictReader((folder / "cases.csv").read_text().splitlines()))


def test_dicom_a_table_and_loose_files_give_the_labels_of_the_imported_case(preprocessed, empty_workspace, tmp_path):
    model, ct = write_model(preprocessed, tmp_path, **TWO_CHANNELS), scan(tmp_path / "in/a")
    ct.write_structure_set(tmp_path / "rs.dcm", organ=[((1, 4), (2, 8), (2, 8))])
    (tmp_path / "training.csv").write_text("case,image:CT,image:PET,labels\na,in/a,in/a,rs.dcm")
    call("nnunet-ext", "import", tmp_path / "training.csv", "-d", 1, "--name", "Phantoms")
    predict(model, empty_workspace.raw / "imagesTr", tmp_path / "expected")
    expected = sitk.ReadImage(tmp_path / "expected/a.nii.gz")
    assert len(np.unique(sitk.GetArrayFromImage(expected))) > 1
    (tmp_path / "new.csv").write_text("image:pet;Case;image:CT\nin/a;a;in/a")
    (tmp_path / "loose").mkdir()
    for number, name in enumerate(("a CT.nrrd", "a_pet.mha")):
        sitk.WriteImage(
            sitk.ReadImage(empty_workspace.raw / f"imagesTr/a_000{number}.nii.gz"), tmp_path / "loose" / name
        )
    for source in ("in", "new.csv", "loose"):
        predict(model, tmp_path / source, tmp_path / f"from {source}")
        found = sitk.ReadImage(tmp_path / f"from {source}/a.nii.gz")
        assert found.IsSameImageGeometryAs(expected)
        np.testing.assert_array_equal(sitk.GetArrayFromImage(found), sitk.GetArrayFromImage(expected))
        assert not list((tmp_path / f"from {source}").glob(".*partial"))


@pytest.mark.parametrize("reader", ["SimpleITKIO", "NibabelIOWithReorient"])
def test_every_format_holds_the_same_labels_and_none_outlasts_its_run(preprocessed, tmp_path, reader, capsys):
    plans = {**TWO_CHANNELS["plans"], "image_reader_writer": reader}
    model, target = write_model(preprocessed, tmp_path, **TWO_CHANNELS | {"plans": plans}), tmp_path / "out"
    ct = scan(tmp_path / "in/a")
    scan(tmp_path / "in/b", "1.2.4").paths[3].unlink()
    with pytest.raises(InputError, match="No prediction of b"):
        predict(model, tmp_path / "in", target, "--format", "nifti", "rtstruct", "seg")
    assert "a slice is missing" in capsys.readouterr().err
    labels, uids = read(target / "a.nii.gz"), [pydicom.dcmread(path).SOPInstanceUID for path in ct.paths]
    seg = highdicom.seg.segread(target / "a.seg.dcm")
    frames = seg.get_pixels_by_source_instance(uids, assert_missing_frames_are_empty=True)
    for index, segment in enumerate(seg.SegmentSequence):
        np.testing.assert_array_equal(frames[..., index], labels == {"organ": 1, "lesion": 2}[segment.SegmentLabel])
    assert pydicom.dcmread(target / "a.rtstruct.dcm").StructureSetROISequence[0].ROIGenerationAlgorithm == "AUTOMATIC"
    volumes = {(row["case"], row["label"]): float(row["volume_ml"]) for row in table(target)}
    assert volumes == pytest.approx(
        {("a", "organ"): (labels == 1).sum() * 0.001875, ("a", "lesion"): (labels == 2).sum() * 0.001875}
    )
    predict(model, tmp_path / "in/a", target)
    assert not list(target.glob("*.dcm"))


def test_any_name_will_do_for_one_channel_and_the_users_table_is_not_replaced(preprocessed, tmp_path):
    model, source = write_model(preprocessed, tmp_path), tmp_path / "in"
    for name in ("=knee.nrrd", "scan_2024.nii"):
        write_scan(source / name)
    predict(model, source, tmp_path / "out")
    assert [row["case"] for row in table(tmp_path / "out")[::2]] == ["'=knee", "scan_2024"]
    predict(model, source / "scan_2024.nii", tmp_path / "one")
    np.testing.assert_array_equal(read(tmp_path / "one/scan_2024.nii.gz"), read(tmp_path / "out/=knee.nii.gz"))
    with pytest.raises(InputError, match="the scans are not DICOM"):
        predict(model, source, tmp_path / "other", "--format", "seg")
    with pytest.raises(InputError, match="would replace the input"):
        predict(model, tmp_path / "one", tmp_path / "one")
    (tmp_path / "out/cases.csv").write_text("mine")
    with pytest.raises(InputError, match=r"would replace cases\.csv"):
        predict(model, source, tmp_path / "out")


@pytest.mark.parametrize("ending", [".png", ".tif", ".nii.gz"])
def test_a_case_depends_on_its_own_files_and_not_on_its_neighbours(tmp_path, ending):
    for case in "ab":
        (tmp_path / f"{case}_0000{ending}").touch()
    (source,) = find_inputs(tmp_path, ["grey"], ending).cases["a"]
    assert source.files() == [tmp_path / f"a_0000{ending}"]


def test_a_bundle_predicts_as_its_model_here_and_in_nnunet_and_names_no_case_or_path(workspace, tmp_path):
    workspace.plan("3dtu", "epochs=1", "batch_size=2", "patch_size=8,16,16")
    workspace.train_briefly("nnUNetTrainer3DTU", "short").perform_actual_validation()
    model, bundle, scans = workspace.model("nnUNetTrainer3DTU"), tmp_path / "model.zip", workspace.raw / "imagesTs"
    edit_json(model / "dataset.json", lambda content: content.update(dataset={"phantom_000": {"label": str(tmp_path)}}))
    weights = {"path": str(tmp_path), "sha256": "", "channels": []}
    edit_json(
        model / "plans.json",
        lambda plans: plans["configurations"]["3d_fullres"]["nnunet_ext"].update(initial_weights=weights),
    )
    steps = Postprocessing.of([[1]]).write_into(model)
    call("nnunet-ext", "export", "--bundle", "-m", model, "-o", bundle, "--postprocessing", steps)
    assert not [
        text for text in ("phantom_0", str(tmp_path), "optimizer_state") if text.encode() in bundle.read_bytes()
    ]
    predict(bundle, scans, tmp_path / "bundled")
    predict(model, scans, tmp_path / "own", "--postprocessing", steps)
    np.testing.assert_array_equal(*(read(tmp_path / name / "phantom_006.nii.gz") for name in ("bundled", "own")))
    summary, trained = (
        json.loads((model / "fold_0/validation/summary.json").read_text()),
        model.rename(tmp_path / "moved"),
    )
    call("nnUNetv2_install_pretrained_model_from_zip", bundle)
    assert f"| organ | 1 | {summary['mean']['1']['Dice']:.3f} | 2 |" in (model / "MODEL_CARD.md").read_text()
    torch.testing.assert_close(
        load_checkpoint(model / "fold_0/checkpoint_final.pth")["network_weights"],
        load_checkpoint(trained / "fold_0" / FINAL)["network_weights"],
    )
    assert (predict_with_stock(model, scans, tmp_path / "stock") / "phantom_006.nii.gz").exists()


def test_a_stock_models_bundle_keeps_its_storage_order_and_a_damaged_one_is_named(preprocessed, tmp_path):
    model, bundle = write_model(preprocessed, tmp_path), tmp_path / "model.zip"
    (model / "storage_order.json").unlink(missing_ok=True)
    validated = write_scan(model / "fold_0/validation/case.nii.gz")
    sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(validated), "RAI"), validated)
    call("nnunet-ext", "export", "--bundle", "-m", model, "-o", bundle)
    bundled, own = (Predictor(each, device="cpu").ensemble.training_scans[0].order for each in (bundle, model))
    assert (bundled, own.usual) == (own, "RAI")
    assert not [name for name in zipfile.ZipFile(bundle).namelist() if "validation" in name]
    bundle.write_bytes(bundle.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"model\.zip is damaged"):
        Predictor(bundle)
