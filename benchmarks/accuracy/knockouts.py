"""Predicts again with a study's trained 3DTU, with one of its paths silenced, to show what the network relies on."""

import argparse
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import nn

from nnunet_ext.core.files import read_json
from nnunet_ext.evaluation.statistics import foreground_mean

from ..report import print_header, print_row
from .scoring import HeldOutCases, load_predictor
from .study import Study


def _zero_output(module: nn.Module) -> None:
    module.register_forward_hook(lambda _, __, output: torch.zeros_like(output))


KNOCKOUTS: dict[str, Callable[[nn.Module], object]] = {
    "The attention in every cell": lambda network: [_zero_output(cell.attention) for cell in network.cells],
    "The whole latent": lambda network: _zero_output(network.norm),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="such as STUDY/runs/3dtu@15min_batch2")
    run = parser.parse_args().run.resolve()
    conditions = read_json(run.parents[1] / "study.json")
    study = Study(str(run.parents[1]), **{key: conditions[key] for key in Study.__annotations__ if key != "folder"})
    result, cases = read_json(run / "result.json"), HeldOutCases(study)
    print_header(run.name, ["Set to zero", "Dice"])
    print_row("Nothing", f"{foreground_mean(np.array(list(result['dice'].values()))):.3f}")
    for name, silence in KNOCKOUTS.items():
        predictor = load_predictor(study, run.name, result["model"])
        silence(predictor.network)
        with TemporaryDirectory() as scratch:
            cases.predict(predictor, Path(scratch), keep_probabilities=False)
            print_row(name, f"{foreground_mean(np.array(list(cases.score(Path(scratch)).values()))):.3f}")


if __name__ == "__main__":
    main()
