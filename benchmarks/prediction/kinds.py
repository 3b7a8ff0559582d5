"""The kinds of job that users run, with untrained networks of nnU-Net's own sizes, five folds and mirroring."""

import time
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_ext.core.files import read_json
from nnunet_ext.inference import Predictor
from nnunet_ext.planning.networks import FAMILIES
from nnunet_ext.store import folders
from nnunet_ext.trainers import nnUNetTrainerExt

from .comparisons import FOLDS, Bench, Rows, speed_up
from .large_ct import CONFIGURATION, save_model, with_network


def _untrained(dataset: str, network: str, folder: Path, name: str = CONFIGURATION, **changes: Any) -> Path:
    source = folders.root(folders.PREPROCESSED) / dataset
    plans, dataset_json = read_json(source / "nnUNetPlans.json"), read_json(source / "dataset.json")
    plans["configurations"][CONFIGURATION] = with_network(plans["configurations"][name], network) | changes
    manager = PlansManager(plans)
    configuration = manager.get_configuration(CONFIGURATION)
    channels = determine_num_input_channels(manager, configuration, dataset_json)
    classes = manager.get_label_manager(dataset_json).num_segmentation_heads
    built = nnUNetTrainerExt.build_network_architecture(manager, configuration, channels, classes, False)
    save_model(built, network, plans, dataset_json, folder, mirror_axes=range(len(configuration.patch_size)))
    for fold in range(1, FOLDS):
        (folder / f"fold_{fold}").symlink_to("fold_0")
    return folder


def kinds_of_job(bench: Bench, dataset: str, cases: int) -> Rows:
    images = folders.root(folders.RAW) / dataset / "imagesTr"
    one, several = bench.cases(images, 1), bench.cases(images, cases)
    stock = _untrained(dataset, "unet", bench.scratch / "stock")
    first_stage = bench.ours(stock, several, 1, "--disable_tta")[1]
    cascade = _untrained(dataset, "unet", bench.scratch / "cascade", previous_stage="3d_lowres")
    jobs = {
        "One scan": (stock, one, {}),
        f"{cases} scans with probabilities": (stock, several, {"save_probabilities": True}),
        f"{cases} scans, a cascade's second stage": (cascade, several, {"previous_stage": first_stage}),
        f"{cases} scans, 2D": (_untrained(dataset, "unet", bench.scratch / "2d", "2d"), several, {}),
    }
    for title, (model, scans, options) in jobs.items():
        flags = ["--save_probabilities"] * ("save_probabilities" in options)
        flags += ["-prev_stage_predictions", str(first_stage)] * ("previous_stage" in options)
        run_stock = bench.stock if model is stock and not options else bench.stock_without_streaming
        theirs, ours = (run(model, scans, FOLDS, *flags)[0].seconds for run in (run_stock, bench.ours))
        start = time.perf_counter()
        Predictor(model, device=bench.device).predict_folder(scans, mkdtemp(dir=bench.scratch), **options)
        yield title, f"{speed_up(theirs, ours, None)}; {time.perf_counter() - start:.1f} s in Python, after the imports"
    theirs = bench.stock(stock, several, FOLDS)[0].seconds
    for network in ("scanext", "3dtu"):
        usage, _ = bench.ours(_untrained(dataset, network, bench.scratch / network), several, FOLDS)
        yield f"{cases} scans, {FAMILIES[network].title} against stock", speed_up(theirs, usage.seconds, 15)
