"""Times and trains a contender's real trainer."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ext.core.device import reuse_freed_memory
from nnunet_ext.core.files import read_json
from nnunet_ext.store.fold_folder import FINAL
from nnunet_ext.training.occasional_plot import OccasionalPlotLogger

from ..measure import seconds_each
from .contenders import CONFIGURATION, KINDS, Contender
from .schedule import STEPS_PER_VALIDATION
from .study import Study


def _build_trainer(study: Study, contender: str) -> nnUNetTrainer:
    parsed = Contender.parse(contender)
    # Stock has no seed of its own.
    seed = parsed.request().settings.training.seed
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    plans, dataset_json = parsed.plans(study.stock_plans()), read_json(study.preprocessed / "dataset.json")
    trainer = KINDS[parsed.kind][0](plans, CONFIGURATION, study.fold, dataset_json, torch.device(study.device))
    # Plots and checkpoints are off everybody's clock, and there would be one for each of a hundred short epochs.
    trainer.logger.local_logger = OccasionalPlotLogger()
    trainer.disable_checkpointing = True
    return trainer


def pace(study: Study, contender: str, seconds: float) -> float:
    trainer = _build_trainer(study, contender)
    trainer.on_train_start()

    def one_round(steps: int = STEPS_PER_VALIDATION) -> None:
        trainer.network.train()
        for _ in range(steps):
            trainer.train_step(next(trainer.dataloader_train))
        trainer.network.eval()
        with torch.no_grad():
            trainer.validation_step(next(trainer.dataloader_val))

    trainer.on_train_epoch_start()
    # On a GPU the warm-up must outlast the batches that the workers queued during compilation.
    one_round(50 if study.device == "cuda" else 2)
    rounds, start = [], time.perf_counter()
    while not rounds or time.perf_counter() - start < seconds:
        rounds.append(seconds_each(one_round, 1, trainer.device))
    for loader in (trainer.dataloader_train, trainer.dataloader_val):
        getattr(loader, "_finish", lambda: None)()
    return float(np.mean(rounds)) / STEPS_PER_VALIDATION


def train(study: Study, contender: str, steps_per_epoch: int, epochs: int) -> dict[str, Any]:
    if study.jobs > 1:
        # Runs that go side by side are not timed, and this changes no number.
        reuse_freed_memory()
    trainer = _build_trainer(study, contender)
    trainer.num_epochs, trainer.num_iterations_per_epoch = epochs, steps_per_epoch
    trainer.num_val_iterations_per_epoch = steps_per_epoch // STEPS_PER_VALIDATION
    trainer.run_training()
    trainer.disable_checkpointing = False
    trainer.save_checkpoint(str(Path(trainer.output_folder, FINAL)))
    log = trainer.logger.local_logger.my_fantastic_logging
    seconds = np.subtract(log["epoch_end_timestamps"], log["epoch_start_timestamps"])
    # Compilation falls into the first epoch, and does not grow with the run.
    seconds[0] = seconds[:2].min()
    return {
        "model": Path(trainer.output_folder_base).name,
        "parameters": sum(weight.numel() for weight in trainer.network.parameters()),
        "batch_size": trainer.batch_size,
        "seconds": float(seconds.sum()) if study.jobs == 1 else None,
        "patch_dice": np.nan_to_num(log["mean_fg_dice"]).tolist(),
    }
