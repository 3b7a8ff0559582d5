"""The share of a default epoch that goes to anything but training iterations."""

import argparse
import io
import os
import time
from contextlib import redirect_stdout
from tempfile import TemporaryDirectory

import torch

from nnunet_ext.store import folders

from .contenders import OURS, build_trainer
from .measure import seconds_each
from .report import against, default_device, hardware, print_header, print_row
from .synthetic import GEOMETRIES, synthetic_dataset

TARGET_PERCENT = 10


def time_a_run(name: str, dataset: str, device: torch.device, epochs: int) -> tuple[float, float, float]:
    """Seconds of start-up, of training iterations, and of validation, plots and checkpoints."""
    marks, start = [], time.perf_counter()
    trainer = build_trainer(name, dataset, device, epochs=epochs)
    for hook in ("on_train_epoch_start", "on_validation_epoch_start"):

        def marked(original: object = getattr(trainer, hook)) -> None:
            seconds_each(original, 1, device)
            marks.append(time.perf_counter())

        setattr(trainer, hook, marked)
    trainer.run_training()
    training = sum(marks[1::2]) - sum(marks[::2])
    return marks[0] - start, training, time.perf_counter() - marks[0] - training


def measure_overhead(dataset: str, names: list[str], device: str, epochs: int) -> None:
    print_header(
        f"{dataset}, {epochs} epochs. {hardware(device)}.",
        ["Trainer", "Start-up s", "Training s", "Rest s", "Not training %"],
    )
    for name in names:
        with TemporaryDirectory() as os.environ[folders.RESULTS], redirect_stdout(io.StringIO()):
            seconds = time_a_run(name, dataset, torch.device(device), epochs)
        print_row(
            name, *(f"{s:.1f}" for s in seconds), against(100 * (1 - seconds[1] / sum(seconds)), TARGET_PERCENT, 1)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-d", dest="dataset", help="a preprocessed dataset; default: a synthetic one")
    parser.add_argument("--contenders", nargs="+", choices=OURS, default=["scanext", "3dtu"])
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("-device", default=default_device())
    arguments = parser.parse_args()
    if arguments.dataset:
        measure_overhead(
            folders.dataset_name(arguments.dataset), arguments.contenders, arguments.device, arguments.epochs
        )
        return
    with synthetic_dataset(GEOMETRIES["abdomen"], 2) as dataset:
        measure_overhead(dataset, arguments.contenders, arguments.device, arguments.epochs)


if __name__ == "__main__":
    main()
