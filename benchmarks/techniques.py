"""What each route is worth: a training step on the CPU with that one switched off, over the default step."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from statistics import median
from tempfile import TemporaryDirectory

import torch

from nnunet_ext.network_architectures.routing import plain_routes, routed_operators
from nnunet_ext.store import folders

from .contenders import build_trainer
from .measure import seconds_each
from .report import hardware, print_header, print_row
from .synthetic import GEOMETRIES, synthetic_dataset

CPU = torch.device("cpu")


def worth_of_routes(network: str, dataset: str, operators: Sequence[str], rounds: int) -> list[str]:
    """The variants take turns in one process, so that a drift in the machine's speed meets them all alike."""
    with redirect_stdout(sys.stderr):
        trainer = build_trainer(network, dataset, CPU)
        trainer.on_train_start()
    batch = next(trainer.dataloader_train)

    def seconds(without: str | None) -> float:
        with plain_routes(without) if without else nullcontext():
            return seconds_each(lambda: trainer.train_step(batch), 1, CPU)

    # The first round sets up oneDNN's kernels.
    _, *timed = [[seconds(without) for without in (None, *operators)] for _ in range(rounds + 1)]
    defaults, *others = zip(*timed, strict=True)
    ratios = [median(one / default for one, default in zip(times, defaults, strict=True)) for times in others]
    return [f"{median(defaults):.3g}", *(f"{ratio:.2f}" for ratio in ratios)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--geometry", choices=GEOMETRIES, default="abdomen")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    geometry, operators = GEOMETRIES[arguments.geometry], routed_operators("cpu")
    print_header(f"{geometry.patch}, batch {arguments.batch}. {hardware('cpu')}.", ["Network", "Step s", *operators])
    with TemporaryDirectory() as results, synthetic_dataset(geometry, arguments.batch) as dataset:
        os.environ[folders.RESULTS] = results
        for network in ("scanext", "3dtu"):
            print_row(network, *worth_of_routes(network, dataset, operators, arguments.rounds))


if __name__ == "__main__":
    main()
