"""The time and size of each page for a thousand cases, which are copies of one model's real ones."""

import json
import os
import shutil
import subprocess
import sys
import time
from itertools import cycle
from pathlib import Path

from nnunet_ext.core.files import read_json, write_json
from nnunet_ext.inference import Predictor
from nnunet_ext.inference.output_folder import RECORDS
from nnunet_ext.scans.cases import list_cases
from nnunet_ext.store import folders
from nnunet_ext.store.fold_folder import FINAL
from nnunet_ext.store.model_folder import ModelFolder

from ..report import against, print_header, print_row

CASES = 1000


def _link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target.resolve())


def _multiply(model: Path, scratch: Path) -> tuple[Path, Path]:
    """A dataset whose fold 0 has validated a thousand cases. Returns its raw folder and that validation."""
    dataset, description = model.parent.name, read_json(model / "dataset.json")
    raw, preprocessed = scratch / folders.RAW / dataset, scratch / folders.PREPROCESSED / dataset
    copy = scratch / folders.RESULTS / dataset / model.name
    for path in (*model.glob("*.json"), ModelFolder(model).get_checkpoint_path(0, FINAL)):
        _link(copy / path.relative_to(model), path)
    cases, summary = list_cases(folders.root(folders.RAW) / dataset, description), []
    for number, path in zip(range(CASES), cycle(sorted(model.glob("fold_*/validation/*.nii.gz")))):
        case, name = cases[path.name.removesuffix(".nii.gz")], f"case{number}"
        _link(copy / f"fold_0/validation/{name}.nii.gz", path)
        _link(raw / f"labelsTr/{name}.nii.gz", case.label)
        for channel, image in case.images.items():
            _link(raw / f"imagesTr/{name}_{channel:04d}.nii.gz", image)
        summary.append({"prediction_file": f"{name}.nii.gz"})
    write_json(copy / "fold_0/validation/summary.json", {"metric_per_case": summary})
    _link(preprocessed / "gt_segmentations", raw / "labelsTr")
    for folder in (raw, preprocessed):
        write_json(folder / "dataset.json", description)
    return raw, copy / "fold_0/validation"


def _predictions(model: Path, raw: Path, target: Path) -> Path:
    """One case is predicted, and the others are copies of it."""
    images, output = target / "images", target / "output"
    channels = sorted((raw / "imagesTr").glob("case0_*"))
    for path in channels:
        _link(images / path.name, path)
    Predictor(model, fast=True).predict_folder(images, output)
    record = json.dumps(read_json(output / RECORDS / "case0.json"))
    for name in (f"case{number}" for number in range(1, CASES)):
        shutil.copyfile(output / "case0.nii.gz", output / f"{name}.nii.gz")
        (output / RECORDS / f"{name}.json").write_text(record.replace("case0.nii.gz", f"{name}.nii.gz"))
        for path in channels:
            _link(images / path.name.replace("case0", name), path)
    return output


def pages(model: Path, scratch: Path) -> None:
    raw, validation = _multiply(model, scratch)
    commands = {
        "review -d": ["review", "-d", raw.name],
        "review -i": ["review", "-i", _predictions(model, raw, scratch / "predictions")],
        "compare": ["compare", "-d", raw.name],
        "evaluate": ["evaluate", raw / "labelsTr", validation, "-djfile", raw / "dataset.json"],
    }
    variables = {name: str(scratch / name) for name in (folders.RAW, folders.PREPROCESSED, folders.RESULTS)}
    print_header(f"{model.parent.name}, copied to {CASES} cases", ["Command", "Seconds", "MB"])
    for title, arguments in commands.items():
        command, start = [Path(sys.executable).with_name("nnunet-ext"), *arguments], time.perf_counter()
        subprocess.run(
            [*command, "-o", scratch / title], env=os.environ | variables, check=True, stdout=subprocess.PIPE
        )
        seconds, (page,) = time.perf_counter() - start, (scratch / title).glob("*.html")
        print_row(title, against(seconds, 60, 1), against(page.stat().st_size / 1e6, 20, 1))
