import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..core.device import is_cuda
from .augmentation.pipeline import CropBatch, DevicePipeline
from .crops import CropSource
from .signals import ignore_in_worker

# Under Python's default, a fork server, each worker would import torch again, and torch would not be told of its death.
START_METHOD = "fork" if sys.platform == "linux" else None


def _unchanged(batch: Any) -> Any:
    return batch


def _end_workers(crops: Iterator[CropBatch], owner: int) -> None:
    # A later loader's workers are forked with a copy of this one.
    if os.getpid() != owner:
        return
    workers = getattr(crops, "_workers", ())
    try:
        getattr(crops, "_shutdown_workers", lambda: None)()
    finally:
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.join()


class BatchLoader(Iterator[dict[str, Any]]):
    """Augmented batches on the training device, without end and in the order of their steps."""

    def __init__(self, source: CropSource, pipeline: DevicePipeline, first_step: int, workers: int) -> None:
        self.pipeline = pipeline
        self.num_processes = workers
        self._crops: Iterator[CropBatch] = iter(
            DataLoader(
                source,
                batch_size=None,
                sampler=count(first_step),
                num_workers=workers,
                multiprocessing_context=START_METHOD if workers else None,
                collate_fn=_unchanged,
                pin_memory=is_cuda(pipeline.device),
                worker_init_fn=ignore_in_worker,
                generator=torch.Generator(),
            )
        )
        # Also at exit, where Python would wait for ever for workers that do not heed SIGTERM.
        self._end = weakref.finalize(self, _end_workers, self._crops, os.getpid())

    def __next__(self) -> dict[str, Any]:
        return self.pipeline(next(self._crops))

    def close(self) -> None:
        """Ends the workers now. A traceback can keep the loader alive for long."""
        self._end()
        self._crops = iter(())


def close_loaders(*loaders: Any) -> None:
    """Ours, or nnU-Net's that a subclass has brought. One's failure keeps no other open."""
    with ExitStack() as closing:
        for loader in loaders:
            if close := getattr(loader, "close", None) or getattr(loader, "_finish", None):
                closing.callback(close)
