import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ..store import folders
from .options import Dataset, Minutes

if TYPE_CHECKING:
    from ..planning.fitting import Budget, Fit


def _sizes(values: Sequence[int]) -> str:
    return "×".join(map(str, values))


def _describe(name: str, fit: "Fit", budget: "Budget") -> str:
    configuration, cost = fit.configuration, fit.cost
    arguments = configuration["architecture"]["arch_kwargs"]
    network = [f"strides {', '.join(map(_sizes, arguments['strides']))}"]
    if "features_per_stage" in arguments:
        network.append(f"widths {', '.join(map(str, arguments['features_per_stage']))}")
    if "window" in arguments:
        network.append(f"window {_sizes(arguments['window'])}")
    if "cells" in arguments:
        network.append(f"{arguments['cells']} cells of width {arguments['token_width']}")
    limit = f"of {budget.gib:.3g}" if budget.holds(cost) else f"(more than the {budget.gib:g} assumed)"
    return (
        f"{name}: patch {_sizes(configuration['patch_size'])}, batch {configuration['batch_size']}\n"
        f"  {'; '.join(network)}\n"
        f"  {cost.parameters / 1e6:.1f}M parameters, {cost.macs / 1e9:.1f} GMACs per patch, "
        f"expected GPU memory {cost.gpu_bytes() / 2**30:.1f} GB {limit}"
    )


def plan(
    dataset: Dataset,
    network: Annotated[str | None, Option(metavar="scanext|3dtu|unet|resenc", help="The network to plan for.")] = None,
    preset: Annotated[str, Option(metavar="tiny|base|large|paper", help="Sizes and recipe.")] = "base",
    name: Annotated[
        str | None, Option(metavar="PLANS", help="The name for -p. Default: from network and preset.")
    ] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting, such as epochs=100. Repeatable.")
    ] = None,
    minutes: Minutes = None,
    gpu_memory: Annotated[float | None, Option(metavar="GB", help="Default: the card that is present, else 8.")] = None,
    like: Annotated[
        Path | None, Option(metavar="MODEL_DIR", help="Fine-tune this model, or one fold or checkpoint of it.")
    ] = None,
    configurations: Annotated[
        list[str] | None, Option("-c", metavar="CONFIG", help="Plan only this one. Repeatable. Default: every 3D one.")
    ] = None,
) -> None:
    """Write a plans file that fits a network to a dataset and a GPU."""
    dataset = folders.dataset_name(dataset)

    from ..planning import planner
    from ..planning.request import TrainedModel, make_request

    request = make_request(network, preset, assignments or (), TrainedModel.read(like) if like else None, minutes)
    result = planner.plan(dataset, request, gpu_memory, name, configurations or ())
    print(f"Wrote {result.path}")
    if minutes:
        print(f"The first fold to start will time its machine, and choose sizes and steps for {minutes:g} minutes.")
    else:
        print(*(_describe(each, fit, result.budget) for each, fit in result.fits.items()), sep="\n")

    family = request.family
    trainer = (request.follows_paper and family.paper_trainer) or family.trainer
    command = ["nnUNetv2_train", dataset, next(iter(result.fits)), "0", "-tr", trainer, "-p", result.path.stem]
    if request.like:
        print(f"Every fold starts from {request.like.weights.path}")
    if result.budget.assumed:
        command += ["-device", "cpu"]
    print(f"Train fold 0 with:\n{shlex.join(command)}")
