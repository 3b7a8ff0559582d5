"""The commands that nnU-Net 2.9 added, on our models."""

import subprocess
import sys

import pytest

from nnunet_ext.inference import Predictor
from support.archives import restore_archive
from support.marks import needs_nnunet_2_9
from support.models import read
from support.workspace import SHORT, call

pytestmark = needs_nnunet_2_9


@pytest.mark.parametrize(
    ("trainer", "plans"), [("nnUNetTrainerSCANeXt", "finished_scanext"), ("nnUNetTrainer3DTUMasked", "finished_3dtu")]
)
def test_the_streaming_predictor_gives_our_labels(workspace, tmp_path, trainer, plans):
    scans = restore_archive(3, workspace, tmp_path) / "scans"
    model_flags = "-d", 1, "-c", "3d_fullres", "-tr", trainer, "-p", plans, "-f", 0, "-device", "cpu"
    call("nnUNetv2_predict_streaming", "-i", scans, "-o", tmp_path / "streaming", *model_flags, "-npp", 1, "-nps", 1)
    assert not Predictor(workspace.model(trainer, plans), device="cpu").predict_folder(scans, tmp_path / "ours")
    expected = read(tmp_path / "ours/phantom_006.nii.gz")
    assert expected.any()
    assert (read(tmp_path / "streaming/phantom_006.nii.gz") == expected).mean() > 0.999


def test_nnunet_trusts_our_networks_in_a_process_that_has_not_imported_them(tmp_path):
    code = (
        "from nnunetv2.utilities.get_network_from_plans import locate_module_class as locate; "
        "print(locate('nnunet_ext.network_architectures.SCANeXt').__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip() == "SCANeXt"


@pytest.mark.parametrize(("network", "trainer"), [("unet", "nnUNetTrainerExt"), ("3dtu", "nnUNetTrainer3DTU")])
def test_the_hub_packages_our_models(workspace, tmp_path, network, trainer):
    import yaml

    workspace.plan(network, *SHORT)
    model = workspace.train_briefly(trainer, "short", fold="all").model_folder
    package = tmp_path / "package"
    command = "nnUNetv2_hub", "package", "-d", 1, "-o", package, "--fold-all-only", "--keep-fp32", "--device", "cpu"
    with pytest.raises(SystemExit):
        call(*command)
    dataset = yaml.safe_load((package / "dataset.yaml").read_text())
    dataset |= {"description": "Phantoms", "license": "CC0-1.0", "data_changes": "none", "preview": "not allowed"}
    dataset["imaging_modality"] = {"0": "MRI"}
    dataset["source"]["url"] = "https://example.org/phantoms"
    (package / "dataset.yaml").write_text(yaml.safe_dump(dataset))
    hub = yaml.safe_load((package / "hub.yaml").read_text())
    hub |= {"weights_license": "CC0-1.0", "variant_notes": {model.name: "The tiny preset of nnunet-ext"}}
    if network == "unet":
        hub["inference_trainer"] = {trainer: "nnUNetTrainer"}
    else:
        hub["external_trainer"] = {"url": "https://example.org/repo", "commit": "abc", "instructions": "pip install ."}
    (package / "hub.yaml").write_text(yaml.safe_dump(hub))
    call(*command)
    for directory, output in ((model.path, "trained"), (package / workspace.dataset / model.name, "packaged")):
        assert not Predictor(directory, device="cpu").predict_folder(workspace.raw / "imagesTs", tmp_path / output)
    assert (read(tmp_path / "trained/phantom_006.nii.gz") == read(tmp_path / "packaged/phantom_006.nii.gz")).all()
