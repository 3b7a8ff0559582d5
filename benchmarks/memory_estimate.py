"""The planner's traced memory against the CPU allocator's measured peak. The trace has no fitted constant."""

import torch

from nnunet_ext.objectives.objective import Task
from nnunet_ext.objectives.optimizer import build_optimizer
from nnunet_ext.planning.cost import GIB, empty_batch, network_for, objective_for, trace_cost
from nnunet_ext.planning.request import make_request
from nnunet_ext.store.settings import read_settings
from nnunet_ext.training.update import update_weights

from .report import against, hardware, print_header, print_row

TOLERANCE_PERCENT = 15
PLANS = [
    ("scanext", "base", (48, 96, 112), (2.5, 1, 1), 2, Task(1, 14)),
    ("scanext", "large", (40, 56, 40), (1, 1, 1), 5, Task(4, 3, regions=True)),
    ("3dtu", "base", (14, 192, 224), (6, 1.5, 1.5), 2, Task(1, 4)),
    ("3dtu", "base", (64, 64, 48), (1, 1, 1), 3, Task(2, 60)),
    ("resenc", "base", (32, 64, 80), (3, 1, 1), 2, Task(3, 5)),
    ("unet", "base", (56, 56, 48), (1, 1, 1), 2, Task(1, 2)),
    ("scanext", "paper", (64, 128, 128), (3, 0.76, 0.76), 2, Task(1, 9)),
    ("3dtu", "paper", (64, 128, 128), (3, 0.76, 0.76), 1, Task(1, 9)),
]


def sized(
    network: str, patch: tuple, spacing: tuple, preset: str = "base", assignments: tuple = (), batch: int = 2
) -> dict:
    request = make_request(network, preset, assignments)
    architecture, stored = request.architecture(patch, spacing), request.settings.model_dump(mode="json")
    return {"patch_size": patch, "batch_size": batch, "architecture": architecture, "nnunet_ext": stored}


def measured_peak_bytes(configuration: dict, task: Task) -> int:
    """The most that torch's CPU allocator held, scratch space included, while a network took two real steps."""
    settings = read_settings(configuration)
    objective = objective_for(configuration)
    loss = objective.build_loss(task)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        network = network_for(configuration, task)
        optimizer = build_optimizer(network, settings.training.model_copy(update={"lr": 0.01}))
        data, targets = empty_batch(configuration, task)
        for _ in range(2):
            objective.training_loss(network, loss, data.normal_(), targets).backward()
            update_weights(optimizer, None, settings.training.max_gradient_norm)
    events = sorted(
        (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    return int(torch.tensor([event.nbytes() for event in events]).cumsum(0).max())


def main() -> None:
    print_header(
        hardware("cpu"), ["Network", "Preset", "Patch", "Batch", "Classes", "Traced GiB", "Measured GiB", "Error %"]
    )
    for network, preset, patch, spacing, batch, task in PLANS:
        configuration = sized(network, patch, spacing, preset, batch=batch)
        traced = trace_cost(configuration, task, on_gpu=False).peak_bytes / GIB
        measured = measured_peak_bytes(configuration, task) / GIB
        error = against(100 * abs(traced / measured - 1), TOLERANCE_PERCENT, digits=1)
        print_row(
            network, preset, "×".join(map(str, patch)), batch, task.classes, f"{traced:.2f}", f"{measured:.2f}", error
        )


if __name__ == "__main__":
    main()
