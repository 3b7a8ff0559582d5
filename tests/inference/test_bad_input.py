import os
import shutil
import sys
import zipfile

import nibabel
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from nnunet_ext.core.errors import InputError
from nnunet_ext.inference import Predictor
from nnunet_ext.inference.output_folder import RECORDS
from nnunet_ext.inference.overlap import overlap
from nnunet_ext.scans.nifti import GRID_FIELDS
from nnunet_ext.store.checkpoint_file import read_checkpoint
from nnunet_ext.store.fold_folder import FINAL
from support.models import REGIONS, read, write_model, write_scan
from support.workspace import call, edit_json, load_checkpoint

NOISE = np.random.default_rng(0).normal(size=(10, 12, 9)).astype(np.float32)


def save(path, voxels=NOISE, affine=None):
    path.parent.mkdir(exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4) if affine is None else affine), path)
    return path


@pytest.fixture
def model(preprocessed, tmp_path):
    return write_model(preprocessed, tmp_path)


def test_each_broken_case_is_named_and_the_others_finish(preprocessed, tmp_path, capsys):
    two_channels = {"normalization_schemes": ["ZScoreNormalization"] * 2, "use_mask_for_norm": [False] * 2}
    plans = {"foreground_intensity_properties_per_channel": {"0": {}, "1": {}}}
    dataset = {"channel_names": {"0": "a", "1": "b"}}
    model, source = write_model(preprocessed, tmp_path, dataset=dataset, plans=plans, **two_channels), tmp_path / "in"
    causes = {
        "cut": "cut_0001.nii.gz cannot be used",
        "stack": "it is 4D",
        "alone": "it has 1 channel(s), and the model takes 2",
        "gap": "channel numbers [1]",
        "nan": "NaN",
        "shifted": "on another grid (origin",
        "huge": "Check the header's spacing",
        "tiny": "Check the header's spacing",
    }
    for name in (*causes, "fine", "zzz"):
        affine = np.diag([*[{"huge": 1000, "tiny": 0.001}.get(name, 1)] * 3, 1])
        for channel in (0, 1):
            save(source / f"{name}_{channel:04d}.nii.gz", NOISE + channel, affine)
    os.truncate(source / "cut_0001.nii.gz", 2000)
    save(source / "stack_0000.nii.gz", np.stack([NOISE, NOISE], -1))
    (source / "alone_0001.nii.gz").unlink()
    (source / "gap_0000.nii.gz").unlink()
    save(source / "nan_0001.nii.gz", np.where(NOISE > 2, np.nan, NOISE))
    save(source / "shifted_0001.nii.gz", affine=np.eye(4) + 5 * np.eye(4, k=3))
    causes |= {save(source / "bare.nii.gz").name[:4]: "no channel number", "other": "other_0000.nrrd cannot be used"}
    (source / "other_0000.nrrd").touch()
    (source / "link_0000.nii.gz").symlink_to("gone")
    causes["link"] = "a link to gone"
    (source / "zzz_0000.nii.gz").rename(source / "zzz_0000.NII.GZ")
    nibabel.save(nibabel.load(source / "zzz_0001.nii.gz"), source / "zzz_0001.nii")
    (source / "zzz_0001.nii.gz").unlink()
    (source / "._fine_0000.nii.gz").write_text("macOS leaves these behind")
    with pytest.raises(InputError, match=f"No prediction of {', '.join(sorted(causes))}"):
        call("nnunet-ext", "predict", "-i", source, "-o", tmp_path / "out", "-m", model, "-device", "cpu")
    told = dict(line.split(" failed: ") for line in capsys.readouterr().err.splitlines() if " failed: " in line)
    assert {name: cause for name, cause in causes.items() if cause not in told[name]} == {}
    made = sorted(path.name for path in (tmp_path / "out").iterdir() if path.suffix != ".json")
    assert made == [RECORDS, "cases.csv", "fine.nii.gz", "zzz.nii.gz"]
    np.testing.assert_array_equal(read(tmp_path / "out/fine.nii.gz"), read(tmp_path / "out/zzz.nii.gz"))


@pytest.mark.parametrize("reader", ["SimpleITKIO", "NibabelIO", "NibabelIOWithReorient"])
def test_an_oblique_grid_is_kept_exactly_and_the_headers_text_is_not(preprocessed, tmp_path, reader):
    affine = np.eye(4)
    affine[:3] = np.c_[Rotation.from_euler("xyz", [0.3, 1.4, -0.2]).as_matrix() * [0.9, 1.1, 2.3], [-91.7, 13.3, 5.1]]
    image = nibabel.Nifti1Image(NOISE, affine)
    image.header["descrip"] = b"a patient's name"
    nibabel.save(image, save(tmp_path / "in/case_0000.nii.gz"))
    model = write_model(preprocessed, tmp_path, plans={"image_reader_writer": reader})
    assert Predictor(model, device="cpu").predict_folder(tmp_path / "in", tmp_path / "out") == {}
    given, made = (nibabel.load(tmp_path / name).header for name in ("in/case_0000.nii.gz", "out/case.nii.gz"))
    np.testing.assert_equal(*([header[field] for field in ("dim", *GRID_FIELDS)] for header in (given, made)))
    assert made["descrip"] == b""


def test_a_failed_write_leaves_nothing_and_continuing_does_just_that_case(model, tmp_path, monkeypatch):
    source, target, predictor = tmp_path / "in", tmp_path / "out", Predictor(model, device="cpu")
    for name in "abc":
        save(source / f"{name}_0000.nii.gz")

    def fill_the_disk(image, path, write=nibabel.save):
        write(image, path)
        if path.name == "b.nii.gz":
            os.truncate(path, 50)
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(nibabel, "save", fill_the_disk)
        assert list(predictor.predict_folder(source, target, save_probabilities=True)) == ["b"]
    assert [*target.rglob("b.*"), *target.glob(".*")] == [target / RECORDS]
    done = []
    predictor.predict_folder(source, target, resume=True, report=lambda name, *_: done.append(name))
    assert done == ["b"]


def test_continuing_never_mixes_the_work_of_two_settings(model, tmp_path):
    source, target, done = tmp_path / "in", tmp_path / "out", []
    for name in "ab":
        save(source / f"{name}_0000.nii.gz")
    Predictor(model, device="cpu").predict_folder(source, target)
    unmirrored = Predictor(model, device="cpu", mirroring=False)
    with pytest.raises(InputError, match="mirroring True -> False"):
        unmirrored.predict_folder(source, target, resume=True)
    unmirrored.predict_folder(source, target, part=(0, 2))
    unmirrored.predict_folder(source, target, resume=True, report=lambda name, *_: done.append(name))
    assert done == ["b"]


def test_logits_that_overflow_fp16_are_recomputed_and_others_are_an_error(model):
    predictor = Predictor(model, device="cpu")
    folds = predictor.ensemble.windows[0].folds
    head = folds.networks[0].decoder.head
    head.weight.mul_(1e6)
    expected, folds.dtype = predictor.predict(NOISE, (1, 1, 1)), torch.float16
    assert expected.any()
    np.testing.assert_array_equal(predictor.predict(NOISE, (1, 1, 1)), expected)
    head.bias[1] = torch.nan
    with pytest.raises(InputError, match="not finite, even in fp32"):
        predictor.predict(NOISE, (1, 1, 1))


class CopiesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return shutil.copytree, (self.path, self.path + "_ran")


def test_a_checkpoint_cannot_run_code_and_a_damaged_one_is_named(model):
    path = model / "fold_0/checkpoint_final.pth"
    torch.save({**load_checkpoint(path), "extra": CopiesAFolder(path.parent)}, path)
    with pytest.raises(InputError, match=r"would run shutil\.copytree"):
        Predictor(model)
    assert not (model / "fold_0_ran").exists()
    os.truncate(path, 1000)
    with pytest.raises(InputError, match=r"checkpoint_final\.pth is damaged"):
        Predictor(model)


def test_a_missing_model_is_answered_with_those_that_exist(model):
    with pytest.raises(InputError, match=f"not a trained model; beside it are {model.name}"):
        Predictor(model.with_name("nnUNetTrainer__other__3d_fullres"))


def test_a_checkpoint_written_under_numpy_1_loads(model, tmp_path):
    with zipfile.ZipFile(model / "fold_0/checkpoint_final.pth") as new, zipfile.ZipFile(tmp_path / "old", "w") as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core", b"numpy.core"))
    assert read_checkpoint(tmp_path / "old")["_best_ema"] == 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-f 0 4", f"no {FINAL} for fold 4; folds that have one: 0"),
        ("-step_size 0", "step size of 0"),
        ("-num_parts 2 -part_id 2", "Part 2 of 2"),
        ("-d 1", "with both -d and -c"),
        ("-m REGIONS", "differ in labels"),
        ("-i REGIONS", "no files named CASE_0000.nii.gz"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(preprocessed, model, tmp_path, options, message):
    other = write_model(preprocessed, tmp_path / "other", dataset=REGIONS)
    source, options = write_scan(tmp_path / "in/case_0000.nii.gz").parent, options.replace("REGIONS", str(other))
    with pytest.raises(InputError, match=message):
        call("nnunet-ext", "predict", "-i", source, "-o", tmp_path / "out", "-m", model, *options.split())
    assert not (tmp_path / "out").exists()


def test_models_with_their_channels_in_another_order_are_not_ensembled(preprocessed, tmp_path):
    def model(*names):
        dataset, folder = {"channel_names": dict(zip("01", names, strict=True))}, tmp_path / "_".join(names)
        return write_model(preprocessed, folder, dataset=dataset, normalization_schemes=["ZScoreNormalization"] * 2)

    usual = model("CT", "PET")
    with pytest.raises(InputError, match="channel ct 0 -> 1"):
        Predictor([usual, model("pet", "ct")])
    assert len(Predictor([usual, model("CT", "SUV")]).models) == 2


@pytest.mark.parametrize("threads", [0, 1, 3])
def test_only_a_few_cases_are_held_at_once(threads):
    held, most = set(), []

    def read_case(item):
        held.add(item)
        most.append(len(held))

    finished = list(overlap(range(50), read_case, lambda item, _: lambda: held.remove(item), threads, threads))
    assert finished == [(item, None) for item in range(50)]
    assert max(most) <= 2 * threads + 1


def test_a_checkpoint_with_a_flipped_bit_is_refused_and_one_with_numpy_values_is_not(model):
    path = model / "fold_0/checkpoint_final.pth"
    log = {"flag": np.True_, "dice": np.ones((2, 3), np.float32), "count": np.uint8(3), "names": np.array(["a"])}
    torch.save({**load_checkpoint(path), "logging": log}, path)
    assert list(Predictor(model).models[0].networks) == [0]
    content = bytearray(path.read_bytes())
    weight = max(load_checkpoint(path)["network_weights"].values(), key=torch.numel)
    content[content.index(weight.numpy().tobytes()[:64])] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="its checksums fail"):
        Predictor(model)


class OwnNetwork(torch.nn.Conv3d):
    def __init__(self, input_channels, num_classes, **_):
        super().__init__(input_channels, num_classes, 1)


def name_in_plans(model, key, name):
    def change(plans):
        configuration = plans["configurations"]["3d_fullres"]
        architecture = configuration["architecture"]
        next(place for place in (architecture, architecture["arch_kwargs"], configuration) if key in place)[key] = name

    edit_json(model / "plans.json", change)


@pytest.mark.parametrize(
    ("key", "name", "message"),
    [
        ("network_class_name", "logging.basicConfig", "not in a trusted package"),
        ("network_class_name", "nnunet_ext.inference.output_folder.logging.basicConfig", "no nn.Module class"),
        ("network_class_name", "nnunet_ext.core.files.write_json", "no nn.Module class"),
        ("nonlin", "builtins.print", "not in a trusted package"),
        ("resampling_fn_data", "deepcopy", "does not name a part of nnU-Net"),
    ],
)
def test_plans_can_name_no_other_code_than_a_network(model, key, name, message):
    name_in_plans(model, key, name)
    with pytest.raises(InputError, match=message):
        Predictor(model)


def test_users_can_trust_their_own_package(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "my_lab", sys.modules[__name__])
    monkeypatch.setattr(OwnNetwork, "__module__", "my_lab")
    name_in_plans(model, "network_class_name", "my_lab.OwnNetwork")
    path = model / "fold_0/checkpoint_final.pth"
    torch.save({**load_checkpoint(path), "network_weights": OwnNetwork(1, 3).state_dict()}, path)
    with pytest.raises(InputError, match="nnUNet_ext_trusted_packages"):
        Predictor(model)
    monkeypatch.setenv("nnUNet_ext_trusted_packages", "monai, my_lab")
    assert isinstance(Predictor(model).models[0].networks[0], OwnNetwork)


def test_a_scan_that_is_plainly_unlike_the_training_scans_is_refused_unless_allowed(preprocessed, tmp_path):
    ct = {"min": -900, "percentile_00_5": -100, "percentile_99_5": 150, "max": 1200, "mean": 30, "std": 40}
    pet = {"min": 0, "percentile_00_5": 0.3, "percentile_99_5": 18, "max": 30}
    model = write_model(
        preprocessed,
        tmp_path,
        dataset={"channel_names": {"0": "CT", "1": "PET"}},
        plans={"foreground_intensity_properties_per_channel": {"0": ct, "1": pet}},
        normalization_schemes=["CTNormalization", "ZScoreNormalization"],
        use_mask_for_norm=[False] * 2,
    )
    shutil.copy(preprocessed.preprocessed / "dataset_fingerprint.json", model)
    predictor, ct, pet = Predictor(model, device="cpu"), 300 * NOISE, NOISE**2
    for image, spacing, cause in [
        ([ct, 0 * pet], 1, "channel 1 is blank"),
        ([ct, ct], 1, "hold the same image"),
        ([pet, ct], 1, "seem swapped; they should be CT and PET"),
        ([ct - ct.min(), pet], 1, r"channel 0 \(CT\) seems to be in other units"),
        ([ct, pet], 0.1, "far too small"),
        ([ct, pet], 10, "far too large"),
    ]:
        with pytest.raises(InputError, match=f"{cause}.*--allow_unusual"):
            predictor.predict(np.stack(image), (spacing,) * 3)
    # Another scanner's slices, and a scale that normalisation removes.
    assert predictor.predict(np.stack([ct, 5000 * pet]), (5, 0.7, 0.7)).shape == NOISE.shape
    assert Predictor(model, device="cpu", allow_unusual=True).predict(np.stack([pet, ct]), (1, 1, 1)).shape == ct.shape
