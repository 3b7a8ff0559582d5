"""Runs folds on this machine, one for each group of GPUs."""

import os
import subprocess
from collections.abc import Mapping, Sequence

from ..core.errors import InputError
from .jobs import Job


def launch(job: Job, environment: Mapping[str, str]) -> subprocess.Popen:
    job.folder.mkdir(parents=True, exist_ok=True)
    with job.log.open("ab") as log:
        return subprocess.Popen(job.command, env={**os.environ, **environment}, stdout=log, stderr=log)


def gpu_slots(wanted: Sequence[int], count: int, per_fold: int) -> list[dict[str, str]]:
    """`wanted` counts within the `count` GPUs that are visible, as `cuda:N` does."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = (listed.split(",") if listed else list(map(str, range(count))))[:count]
    if unknown := [index for index in wanted if index not in range(count)]:
        raise InputError(f"There is no GPU {unknown[0]}; --gpus takes 0 to {count - 1} here.")
    names = [visible[index] for index in dict.fromkeys(wanted)] or visible
    if len(names) < per_fold:
        raise InputError(f"-num_gpus {per_fold} needs that many GPUs, and {len(names)} can be used.")
    starts = range(0, len(names) - per_fold + 1, per_fold)
    return [{"CUDA_VISIBLE_DEVICES": ",".join(names[start : start + per_fold])} for start in starts]


class LocalRunner:
    poll_seconds = 0.2

    def __init__(self, slots: Sequence[Mapping[str, str]]) -> None:
        """Each slot is the environment of one fold at a time."""
        self._free = list(slots)
        self._running: dict[Job, tuple[subprocess.Popen, Mapping[str, str]]] = {}

    def start(self, job: Job, unfinished_first_stage: Sequence[Job]) -> bool:
        if unfinished_first_stage or not self._free:
            return False
        slot = self._free.pop(0)
        self._running[job] = launch(job, slot), slot
        return True

    def active(self) -> dict[Job, str]:
        for job, (process, slot) in list(self._running.items()):
            if process.poll() is not None:
                del self._running[job]
                self._free.append(slot)
        return dict.fromkeys(self._running, "running")

    def leave(self) -> str:
        for process, _ in self._running.values():
            process.terminate()
        for process, _ in self._running.values():
            process.wait()
        return "Stopped. Run the same command to go on."
