"""From raw data to plans with a time budget, for `crossval --minutes`."""

from collections.abc import Sequence

from ..core.errors import InputError
from ..data.check import check_dataset
from ..planning import planner
from ..planning.networks import UNET
from ..planning.request import make_request
from ..store import folders
from ..store.preprocessed import TRUTHS
from .jobs import Pair, identify


def _check_if_new(dataset: str) -> None:
    if (folders.root(folders.PREPROCESSED) / dataset / TRUTHS).is_dir():
        return
    cases, problems = check_dataset(folders.root(folders.RAW) / dataset)
    print(*problems, f"{dataset}: {cases} cases checked.", sep="\n", flush=True)
    if errors := sum(problem.is_error for problem in problems):
        raise InputError(f"{dataset} has {errors} errors, listed above. Nothing was trained.")


def plan_for_minutes(dataset: str, trainers: Sequence[str], configuration: str, minutes: float) -> list[Pair]:
    """Each trainer with its plans. What is already there is kept."""
    requests = {}
    for trainer in dict.fromkeys(trainers):
        is_ours, family = identify(trainer)
        if not is_ours:
            raise InputError(f"{trainer} cannot keep to --minutes. For a U-Net that can, use -tr nnUNetTrainerExt.")
        requests[trainer] = make_request((family or UNET).key, minutes=minutes)
    _check_if_new(dataset)
    pairs = []
    for trainer, request in requests.items():
        name = planner.default_name(request) + ("" if configuration == planner.FULLRES else f"_{configuration}")
        planner.plan(dataset, request, None, name, [configuration])
        pairs.append((trainer, name))
    return pairs
