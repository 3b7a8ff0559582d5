"""Does one task of `Study.once`, so that no contender inherits another's memory or caches."""

import json
import sys
from pathlib import Path

import torch

from nnunet_ext.core.files import write_json

from .scoring import ensemble, predict
from .study import Study
from .training import pace, train

TASKS = {"pace": pace, "train": train, "predict": predict, "ensemble": ensemble}

if __name__ == "__main__":
    order = json.loads(sys.argv[1])
    study, task, answer = Study(**order.pop("study")), TASKS[order.pop("task")], Path(order.pop("answer"))
    torch.set_num_threads(study.threads)
    torch.backends.cudnn.benchmark = True
    write_json(answer, task(study, **order))
