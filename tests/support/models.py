"""Trained models without the training: random weights under plans of any kind, and nnU-Net's answer with them."""

import json
from copy import deepcopy

import numpy as np
import SimpleITK as sitk
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_ext.data.phantoms import make_phantom
from nnunet_ext.planning.request import make_request
from nnunet_ext.store.model_folder import STORAGE_ORDER
from nnunet_ext.trainers import nnUNetTrainerExt

REGIONS = {"labels": {"background": 0, "whole": [1, 2], "core": 2}, "regions_class_order": [1, 2]}


def write_model(workspace, folder, network="unet", name="3d_fullres", folds=(0,), dataset=(), plans=(), **changes):
    plans = {**workspace.plans("nnUNetPlans"), **dict(plans)}
    dataset_json = {**json.loads((workspace.raw / "dataset.json").read_text()), **dict(dataset)}
    configuration = deepcopy(plans["configurations"]["2d" if name == "2d" else "3d_fullres"])
    request, trainer = make_request(network, "tiny"), "nnUNetTrainer"
    if name != "2d":
        configuration["patch_size"] = [8, 16, 16]
        configuration["architecture"] = request.architecture([8, 16, 16], [1, 1, 1])
        trainer = "nnUNetTrainer" if network == "unet" else request.family.trainer
    plans["configurations"] = {name: configuration | changes}
    manager, folder = PlansManager(plans), folder / f"{trainer}__{plans['plans_name']}__{name}"
    channels = determine_num_input_channels(manager, name, dataset_json)
    classes = manager.get_label_manager(dataset_json).num_segmentation_heads
    for fold in folds:
        built = nnUNetTrainerExt.build_network_architecture(manager, manager.get_configuration(name), channels, classes)
        checkpoint = {
            "network_weights": built.state_dict(),
            "trainer_name": trainer,
            "init_args": {"configuration": name},
            "inference_allowed_mirroring_axes": (0, 1),
            "_best_ema": np.float32(0.5),
        }
        (folder / f"fold_{fold}").mkdir(parents=True)
        torch.save(checkpoint, folder / f"fold_{fold}/checkpoint_final.pth")
    (folder / "plans.json").write_text(json.dumps(plans))
    (folder / "dataset.json").write_text(json.dumps(dataset_json))
    if plans["image_reader_writer"].endswith("WithReorient"):
        # A trained model shows this through its validation files.
        (folder / STORAGE_ORDER).write_text(json.dumps({"usual": "LPS", "targets": ["LPS"]}))
    return folder


def write_scan(path, shape=(12, 30, 26), spacing=(1.3, 0.7, 0.8)):
    """With a margin of zeros, for the crop to find. `spacing` is in the array's order."""
    voxels = np.pad(make_phantom(np.random.default_rng(1), shape)[0], [(1, 0), (0, 3), (2, 1)])
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing(spacing[::-1])
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)
    return path


def predict_with_stock(model, source, target, previous=None):
    predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model), None)
    target.mkdir()
    files = [[str(path)] for path in sorted(source.iterdir())]
    predictor.predict_from_files_sequential(files, str(target), True, True, previous and str(previous))
    return target


def read(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))
