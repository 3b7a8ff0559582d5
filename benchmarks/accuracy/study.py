"""One comparison: what all its runs share, and the folder that keeps them."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from nnunet_ext.core.errors import InputError
from nnunet_ext.core.files import read_json, write_json
from nnunet_ext.store import folders
from nnunet_ext.store.plans import differences
from nnunet_ext.store.split_file import split_path

from ..report import hardware


def results_in(folder: Path) -> list[dict[str, Any]]:
    return [read_json(path) for path in sorted(folder.glob("runs/*/result.json"))]


@dataclass(frozen=True)
class Study:
    folder: str
    dataset: str
    fold: int
    patch_size: str | None
    mirroring: bool
    device: str
    # Runs that go side by side. Each gets its share of the cores, when its pace is taken too.
    jobs: int

    @property
    def threads(self) -> int:
        return 1 if self.device == "cuda" else max(1, (os.cpu_count() or 1) // self.jobs)

    @property
    def preprocessed(self) -> Path:
        return folders.root(folders.PREPROCESSED) / self.dataset

    @property
    def test_cases(self) -> list[str]:
        return read_json(split_path(self.dataset))[self.fold]["val"]

    def stock_plans(self) -> dict[str, Any]:
        return read_json(self.preprocessed / "nnUNetPlans.json")

    def open(self) -> None:
        """Runs are only comparable under one set of conditions, so a folder keeps those that it began with."""
        conditions = {**asdict(self), "hardware": hardware(self.device), "test_cases": self.test_cases}
        del conditions["folder"]
        path = Path(self.folder, "study.json")
        if path.exists() and (changed := differences(read_json(path), conditions)):
            raise InputError(f"{self.folder} holds runs under other conditions ({changed[0][:200]}); use another -o.")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, conditions)

    def run_folder(self, name: str) -> Path:
        return Path(self.folder, "runs", name)

    def once(self, task: str, answer: Path, **arguments: Any) -> Any:
        """What a task of `worker` wrote to `answer`. If that is missing, a process of its own does the task now."""
        answer.parent.mkdir(parents=True, exist_ok=True)
        log = answer.with_suffix(".log")
        with FileLock(answer.with_suffix(".lock")):
            if not answer.exists():
                print(f"{task}: {answer.parent.name}", file=sys.stderr, flush=True)
                environment = {**os.environ, folders.RESULTS: str(answer.parent / "results")}
                if self.jobs > 1:
                    environment |= {"OMP_NUM_THREADS": str(self.threads), "nnUNet_n_proc_DA": "0"}
                order = json.dumps({"study": asdict(self), "task": task, "answer": str(answer), **arguments})
                command, project = (
                    [sys.executable, "-m", "benchmarks.accuracy.worker", order],
                    Path(__file__).parents[2],
                )
                with log.open("w") as output:
                    if subprocess.run(command, env=environment, stdout=output, stderr=output, cwd=project).returncode:
                        cause = "".join(log.read_text(errors="replace").strip().splitlines()[-1:])
                        raise InputError(f"{answer.parent.name} failed ({cause}); see {log}.")
        return read_json(answer)
