"""Runs each fold as a Slurm job, which requeues itself at the time limit and when it is pre-empted."""

import getpass
import hashlib
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from ..core.errors import InputError
from .jobs import Job
from .local import launch

# How long before the limit Slurm warns, and so how long a trainer has for its checkpoint.
WARNING_SECONDS = 90
DEFAULTS = {"time": "24:00:00", "cpus_per_task": "12", "mem": "64G"}
MAX_REQUEUES = 1000


class FoldTask:
    """What submitit pickles, and calls on the node."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def _wait(self, seconds: float) -> None:
        # Popen.wait would deadlock with a second one in the signal handler.
        deadline = time.monotonic() + seconds
        while self._process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.2)

    def __call__(self) -> None:
        self._process = launch(self.job, {})
        self._wait(float("inf"))
        if self._process.returncode in (-signal.SIGTERM, 128 + signal.SIGTERM):
            # Slurm is taking the node. Ending now would count as a failure, and forgo the requeue.
            time.sleep(WARNING_SECONDS)
        if self._process.returncode:
            raise RuntimeError(f"The fold failed; see {self.job.log}")

    def checkpoint(self) -> Any:
        from submitit.helpers import DelayedSubmission

        self._process.terminate()
        self._wait(WARNING_SECONDS / 2)
        return DelayedSubmission(FoldTask(self.job))


def _job_name(job: Job) -> str:
    """The same for the same fold, so that a second command finds the first one's jobs."""
    return f"nnunet-fold{job.fold}-{hashlib.sha256(bytes(job.folder.resolve())).hexdigest()[:12]}"


class SlurmRunner:
    poll_seconds = 10.0

    def __init__(self, options: Sequence[str], gpus_per_fold: int) -> None:
        if not find_spec("submitit"):
            raise InputError("--slurm needs one more package: pip install submitit")
        if not shutil.which("sbatch"):
            raise InputError("--slurm needs Slurm's sbatch, which is not on the PATH.")
        if bare := [option for option in options if "=" not in option]:
            raise InputError(f"--sbatch {bare[0]} is not allowed; write KEY=VALUE, such as partition=gpu.")
        given = {key.replace("-", "_"): value for key, _, value in (option.partition("=") for option in options)}
        self._options = DEFAULTS | ({"gres": f"gpu:{gpus_per_fold}"} if gpus_per_fold else {})
        # sbatch refuses two ways of asking for one resource.
        for default, prefix in (("mem", "mem"), ("gres", "gpus")):
            if any(key.startswith(prefix) for key in given):
                self._options.pop(default, None)
        self._options |= given
        self._ids: dict[Job, str] = {}
        self._queue = self._read_queue()
        if self._queue is None:
            raise InputError("Slurm's squeue does not answer, so no job was submitted.")

    @staticmethod
    def _read_queue() -> dict[str, tuple[str, str]] | None:
        """The ID and state of each of the user's jobs, by name."""
        command = ["squeue", "--noheader", "--user", getpass.getuser(), "--format", "%i %T %j"]
        answer = subprocess.run(command, capture_output=True, text=True)
        rows = (line.split(maxsplit=2) for line in answer.stdout.splitlines())
        return None if answer.returncode else {row[-1]: (row[0], row[1].lower()) for row in rows}

    def start(self, job: Job, unfinished_first_stage: Sequence[Job]) -> bool:
        import submitit

        queue = self._queue = self._queue or {}
        if _job_name(job) not in queue:
            options: dict[str, Any] = {**self._options, "requeue": True}
            if unfinished_first_stage:
                ids = ":".join(self._ids[earlier] for earlier in unfinished_first_stage)
                options |= {"dependency": f"afterok:{ids}", "kill_on_invalid_dep": "yes"}
            executor = submitit.SlurmExecutor(job.folder / "slurm", max_num_timeout=MAX_REQUEUES)
            executor.update_parameters(
                job_name=_job_name(job), signal_delay_s=WARNING_SECONDS, additional_parameters=options
            )
            try:
                queue[_job_name(job)] = executor.submit(FoldTask(job)).job_id, "pending"
            except submitit.core.utils.FailedJobError as error:
                raise InputError(f"Slurm refused fold {job.fold}: {str(error).strip()}") from error
        self._ids[job] = queue[_job_name(job)][0]
        return True

    def active(self) -> dict[Job, str]:
        # A busy controller sometimes does not answer. Its jobs are then as they were.
        if (answer := self._read_queue()) is not None:
            self._queue = answer
        queue = self._queue or {}
        return {job: "job {} {}".format(*queue[_job_name(job)]) for job in self._ids if _job_name(job) in queue}

    def leave(self) -> str:
        return f"The jobs go on. Run the same command to watch them, or: scancel {' '.join(self._ids.values())}"
