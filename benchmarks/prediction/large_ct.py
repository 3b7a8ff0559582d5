"""A large CT, and models fitted briefly to it so that their logits are like real ones."""

import os
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from scipy.ndimage import gaussian_filter

from nnunet_ext.core.device import reuse_freed_memory
from nnunet_ext.core.files import write_json
from nnunet_ext.objectives.optimizer import build_optimizer, set_learning_rate
from nnunet_ext.objectives.schedule import learning_rate
from nnunet_ext.planning.networks import FAMILIES
from nnunet_ext.planning.stock_plans import stock_plans
from nnunet_ext.scans.reading import read_scan
from nnunet_ext.store import folders
from nnunet_ext.store.settings import Training
from nnunet_ext.trainers import nnUNetTrainerExt

DATASET, CONFIGURATION = "Dataset903_CT", "3d_fullres"
LARGE_SIZE = (512, 512, 150)
CROP_EDGE, FIT_STEPS, FIT_RATE = 64, 60, 0.01
# The class count of each U-Net.
MODELS = {"stock": 14, "many": 117}
# The source CT has 3 mm, and the models are planned and fitted at 1.5 mm, as TotalSegmentator's are.
UPSAMPLING = 2
BODY_SPACING, BODY_REPEATS = (0.8, 0.8, 1.0), 4
# As TotalSegmentator's.
MANY_CLASSES_PATCH = [128] * 3


def _read_ct(image: Path, labels: Path) -> tuple[sitk.Image, np.ndarray]:
    return sitk.ReadImage(image), sitk.GetArrayFromImage(sitk.ReadImage(labels)).astype(int)


def _synthetic_ct() -> tuple[sitk.Image, np.ndarray]:
    rng = np.random.default_rng(0)
    labels = gaussian_filter(rng.normal(size=(14, 30, 101, 122)), (0, 8, 8, 8)).argmax(0)
    image = sitk.GetImageFromArray((40 * labels + rng.normal(1, 10, labels.shape)).astype(np.int16))
    image.SetSpacing((3, 3, 3))
    return image, labels


def with_classes(labels: np.ndarray, classes: int) -> np.ndarray:
    """The largest structures. Where there are too few, each is cut into thirds from front to back."""
    if len(np.unique(labels)) < classes:
        labels = np.where(labels > 0, 3 * labels + 3 * np.arange(labels.shape[1])[:, None] // labels.shape[1], 0)
    sizes = np.bincount(labels.ravel())[1:]
    largest = np.argsort(-sizes)[: classes - 1] + 1
    renumbered = np.zeros(len(sizes) + 1, np.uint8)
    renumbered[largest] = np.arange(1, len(largest) + 1)
    return renumbered[labels]


def enlarged(image: sitk.Image, interpolator: int) -> sitk.Image:
    spacing = np.multiply(image.GetSpacing(), image.GetSize()) / LARGE_SIZE
    grid = {"outputOrigin": image.GetOrigin(), "outputSpacing": spacing, "outputDirection": image.GetDirection()}
    return sitk.Resample(image, LARGE_SIZE, interpolator=interpolator, useNearestNeighborExtrapolator=True, **grid)


def _write(image: sitk.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)


def _dataset_json(classes: int) -> dict:
    labels = {"background": 0, **{f"class_{label}": label for label in range(1, classes)}}
    return {"channel_names": {"0": "CT"}, "labels": labels, "numTraining": 1, "file_ending": ".nii.gz"}


def with_network(configuration: dict, network: str) -> dict:
    """`unet` leaves nnU-Net's own."""
    family, sizes = FAMILIES[network], (configuration["patch_size"], configuration["spacing"])
    return configuration | (
        {} if network == "unet" else {"architecture": family.architecture(family.options(), *sizes)}
    )


def save_model(
    built: torch.nn.Module, network: str, plans: dict, dataset_json: dict, folder: Path, mirror_axes: Sequence[int] = ()
) -> None:
    checkpoint = {
        "network_weights": built.state_dict(),
        "trainer_name": "nnUNetTrainer" if network == "unet" else FAMILIES[network].trainer,
        "init_args": {"configuration": CONFIGURATION},
        "inference_allowed_mirroring_axes": tuple(mirror_axes) or None,
    }
    (folder / "fold_0").mkdir(parents=True, exist_ok=True)
    torch.save(checkpoint, folder / "fold_0/checkpoint_final.pth")
    write_json(folder / "dataset.json", dataset_json)
    write_json(folder / "plans.json", plans)


def _fit(plans: dict, voxels: np.ndarray, labels: np.ndarray, classes: int, folder: Path) -> None:
    plans, device = deepcopy(plans), "cuda" if torch.cuda.is_available() else "cpu"
    configuration = plans["configurations"][CONFIGURATION]
    manager, intensities = PlansManager(plans), plans["foreground_intensity_properties_per_channel"]["0"]
    voxels = voxels.clip(intensities["percentile_00_5"], intensities["percentile_99_5"]) - intensities["mean"]
    total_stride = np.prod(configuration["architecture"]["arch_kwargs"]["strides"], axis=0)
    crop = np.minimum(configuration["patch_size"], CROP_EDGE) // total_stride * total_stride
    padding = [(0, max(0, missing)) for missing in crop - labels.shape]
    image = torch.tensor(np.pad(voxels / intensities["std"], padding), dtype=torch.float32, device=device)
    target = torch.tensor(np.pad(labels, padding), dtype=torch.long, device=device)
    torch.manual_seed(0)
    built = nnUNetTrainerExt.build_network_architecture(
        manager, manager.get_configuration(CONFIGURATION), 1, classes, False
    )
    recipe = Training(epochs=1, iterations_per_epoch=FIT_STEPS, optimizer="adamw", lr=FIT_RATE, weight_decay=0)
    optimizer = build_optimizer(built.to(device), recipe)
    weights = (target.flatten().bincount(minlength=classes) + 100.0) ** -0.5
    for step in range(FIT_STEPS):
        starts = np.random.default_rng(step).integers(target.shape - crop + 1)
        box = tuple(map(slice, starts, starts + crop))
        set_learning_rate(optimizer, learning_rate(recipe, step))
        torch.nn.functional.cross_entropy(built(image[box][None, None]), target[box][None], weights).backward()
        optimizer.step()
        optimizer.zero_grad()
    if classes == MODELS["many"]:
        configuration["patch_size"] = MANY_CLASSES_PATCH
    save_model(built, "unet", plans, _dataset_json(classes), folder)


def prepare_ct(work: Path, files: tuple[Path, Path] | None, model: str = "stock") -> None:
    """Writes the scans and `models/NAME/` into `work`, unless they are there. No files gives a phantom."""
    if (work / "models" / model / "plans.json").exists():
        return
    reuse_freed_memory()
    image, labels = _read_ct(*files) if files else _synthetic_ct()
    large = enlarged(image, sitk.sitkLinear)
    _write(large, work / "large/ct_0000.nii.gz")
    _write(large, work / "large/copy_0000.nii.gz")
    if model == "many":
        body = sitk.GetImageFromArray(np.tile(sitk.GetArrayViewFromImage(large), (BODY_REPEATS, 1, 1)))
        body.SetSpacing(BODY_SPACING)
        _write(body, work / "body/ct_0000.nii.gz")

    image = sitk.Expand(image, [UPSAMPLING] * 3, sitk.sitkLinear)
    labels = np.kron(labels, np.ones([UPSAMPLING] * 3, int))
    os.environ.update({variable: str(work / variable) for variable in (folders.RAW, folders.PREPROCESSED)})
    raw, label_image = work / folders.RAW / DATASET, sitk.GetImageFromArray(with_classes(labels, 14))
    label_image.CopyInformation(image)
    _write(image, raw / "imagesTr/ct_0000.nii.gz")
    _write(label_image, raw / "labelsTr/ct.nii.gz")
    write_json(raw / "dataset.json", _dataset_json(14))
    plans = stock_plans(DATASET, reorient=True)
    # The fit must see the voxels as the plans' reader gives them.
    reader = PlansManager(plans).image_reader_writer_class
    label_image = sitk.GetImageFromArray(with_classes(labels, MODELS[model]))
    label_image.CopyInformation(image)
    _write(label_image, work / "labels.nii.gz")
    voxels, targets = (
        read_scan([path], reader).voxels[0].transpose(plans["transpose_forward"])
        for path in (raw / "imagesTr/ct_0000.nii.gz", work / "labels.nii.gz")
    )
    _fit(plans, voxels, targets, MODELS[model], work / "models" / model)
