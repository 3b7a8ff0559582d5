"""The base trainer. It connects this package's parts to nnU-Net's hooks."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from copy import deepcopy
from math import inf, isfinite
from pathlib import Path
from time import time
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import Tensor, nn

from ..compat import trainer as nnunet
from ..compat.checkpoint_names import find_checkpoint, find_checkpoint_files, require_loadable_by_trainer
from ..compat.release import TRAINING_SIGNATURES, require_signatures
from ..core.compilation import Compilation, has_regions
from ..core.device import CUDA, is_cuda, prepare_process, should_use_channels_last
from ..core.errors import InputError
from ..core.files import write_json
from ..core.locks import exclusive
from ..core.progress_bar import progress_bar
from ..data.default_split import ensure_split
from ..inference.channels_last import use_channels_last
from ..inference.model import Model
from ..network_architectures.routes.kernel_choice import choose_kernels
from ..objectives import Objective, Supervised
from ..objectives.objective import DeepSupervisionLoss, Task
from ..objectives.optimizer import build_optimizer, match_state_layout
from ..objectives.schedule import StepSchedule
from ..planning.frozen_plans import architecture_for, settle_plans
from ..planning.networks import SCANEXT, Family, family_of
from ..planning.recipe import RecipeRule
from ..scans.meanings import input_names
from ..store.appearance import sample_appearances
from ..store.checkpoint_file import read_checkpoint
from ..store.checksums import is_valid_checkpoint
from ..store.fold_folder import LATEST, PREVIOUS, set_damaged_aside, set_earlier_run_aside
from ..store.model_folder import APPEARANCES, ModelFolder
from ..store.preprocessed import CaseTurner, PreprocessedData, TurnedDatasetClass
from ..store.provenance import describe_run, record_in
from ..store.settings import SETTINGS_KEY, Settings, Training, read_settings
from ..store.split_file import FoldCases, held_out_cases, require_fold, require_same_split
from ..store.staleness import require_fresh
from . import advice, fine_tuning, step
from .augmentation.recipes import AugmentationGeometry
from .background_prior import start_from_background
from .checkpoints import CheckpointWriter, furthest_checkpoint, remove_staged_checkpoints
from .compiled_check import CompiledCheck
from .data import Sampling, require_previous_stage
from .divergence import Diverged, DivergenceGuard, require_finite_weights
from .loader import close_loaders
from .occasional_plot import OccasionalPlotLogger
from .overlap_counts import OverlapCounts
from .precision import training_dtype
from .replay import Replayer
from .run_state import Phase, RunState
from .seeding import Seeds
from .signals import STOP, SignalRequests
from .subclassing import VariantsFirst, overrides, replaced_by, require_kept
from .timing import Rehearsal, compiles
from .validation import FoldValidation

# The settings that nnU-Net keeps as attributes of the trainer, where scripts and subclasses may overwrite them.
ATTRIBUTES = {
    "epochs": "num_epochs",
    "iterations_per_epoch": "num_iterations_per_epoch",
    "val_iterations_per_epoch": "num_val_iterations_per_epoch",
    "lr": "initial_lr",
    "weight_decay": "weight_decay",
}


def validate(trainer: nnUNetTrainer, save_probabilities: bool, keep_since: float = inf) -> None:
    """The end of a fold, for any trainer. Keeps the predictions that were made after `keep_since`."""
    trainer.set_deep_supervision_enabled(False)
    network = deepcopy(nnunet.get_bare_network(trainer)).eval()
    trainer.set_deep_supervision_enabled(trainer.enable_deep_supervision)
    folder, mirror_axes = ModelFolder(Path(trainer.output_folder_base)), trainer.inference_allowed_mirroring_axes
    described = trainer.plans_manager, trainer.configuration_manager, trainer.dataset_json
    validation = FoldValidation(
        model=Model(folder, *described, tuple(mirror_axes or ()), {trainer.fold: network}),
        data_folder=Path(trainer.preprocessed_dataset_folder),
        previous_stage=trainer.folder_with_segs_from_previous_stage,
        # A stock trainer takes its cases as they are stored, whatever the plans say.
        turner=getattr(trainer.dataset_class, "turner", CaseTurner()),
        device=trainer.device,
        save_probabilities=save_probabilities,
        log=trainer.print_to_log_file,
    )
    with exclusive(Path(trainer.output_folder), "training") if nnunet.get_global_rank(trainer) == 0 else nullcontext():
        summary = validation.run(trainer.do_split()[1], keep_since)
    if summary:
        for label, means in summary["mean"].items():
            trainer.logger.log_summary(f"final_val/class_{label}_dice", means["Dice"])
        trainer.logger.log_summary("final_val/foreground_dice", summary["foreground_mean"]["Dice"])
        trainer.print_to_log_file("Validation complete")
        trainer.print_to_log_file("Mean Validation Dice: ", summary["foreground_mean"]["Dice"])


class nnUNetTrainerExt(nnUNetTrainer, metaclass=VariantsFirst):
    """Trains whatever network the plans name, with this package's recipe.

    Subclass it as you would `nnUNetTrainer`, alone or together with nnU-Net's variants in either order. Each override
    takes effect, or is refused before training starts.

    Args:
        plans: The content of a plans file.
        configuration: One of its configurations, such as `3d_fullres`.
        fold: A fold of the dataset's split, or `all`.
        dataset_json: The content of the dataset's `dataset.json`.
        device: Where to train.

    Raises:
        InputError: If the plans are for another network, or if they, the labels or the data have changed since an
            earlier fold was trained.

    Example:
        >>> trainer = get_trainer_from_args("4", "3d_fullres", 0, "nnUNetTrainerExt")
        >>> trainer.num_epochs = 100
        >>> trainer.run_training()
        >>> trainer.perform_actual_validation()
    """

    # The network that it trains under any plans. None for the one that they name.
    family: ClassVar[Family | None] = None
    objective_type: ClassVar[type[Objective]] = Supervised

    def __init__(
        self, plans: dict, configuration: str, fold: int | str, dataset_json: dict, device: torch.device = CUDA
    ) -> None:
        require_signatures(TRAINING_SIGNATURES)
        nnunet.require_supported_bases(type(self))
        dataset = plans["dataset_name"]
        self.model_folder = ModelFolder.of(dataset, type(self).__name__, plans["plans_name"], configuration)
        require_fold(dataset, fold)

        def fit_time(data: PreprocessedData) -> dict[str, Any]:
            return Rehearsal(data, dataset_json, self.objective_type, self.model_folder, device).fit()

        settled = settle_plans(
            plans, dataset_json, self.family, self.objective_type, self.model_folder, device.type, fit_time
        )
        self.data = PreprocessedData(settled, configuration)
        self.settings = read_settings(self.data.configuration)
        self.recipe_rule = RecipeRule.of(self.data, self.data.configuration)
        self.turner = self.data.turner(self.settings.data)
        self._require_usable_overrides()
        is_resumed = plans.get("continue_training", False)
        super().__init__({**settled, "continue_training": is_resumed}, configuration, fold, dataset_json, device)

        self._adopt_settings()
        self.state = RunState(Phase.TO_RESUME if is_resumed else Phase.NEW)
        self.is_first_rank = nnunet.get_global_rank(self) == 0
        self.objective = self.objective_type(self.data.configuration)
        self.seeds = Seeds(self.settings.training.seed, fold, nnunet.get_global_rank(self))
        self.dtype = training_dtype(self.settings.training.precision, self.device, self.data.configuration)
        self.grad_scaler = torch.amp.GradScaler(self.device.type) if self.dtype == torch.float16 else None
        self.compilation, self.replayer = Compilation(self.print_to_log_file), Replayer(self.print_to_log_file)
        self.compiled_check, self.checkpoint_writer = CompiledCheck(), CheckpointWriter()
        self.counts = OverlapCounts(self.label_manager.has_regions, self.label_manager.ignore_label)
        self.logger.local_logger = OccasionalPlotLogger()
        self.progress = progress_bar("steps", self.is_first_rank)
        self.progress_task = self.progress.add_task(f"Fold {fold}")
        # Both are filled in once there is a network.
        self.guard, self._untrained_weights = DivergenceGuard(nn.Module()), list[float]()
        self._cases: FoldCases | None = None

    def _require_usable_overrides(self) -> None:
        own_objective = self.objective_type.__name__ if self.objective_type is not Supervised else None
        objective_is_lost = own_objective and f"the {own_objective} objective would be lost"
        is_turned = replaced_by(type(self), "perform_actual_validation") and self.turner.turns_any(self.data)
        reasons = {
            "build_network_architecture": f"it would not train {self.family.title}" if self.family else None,
            "_build_loss": objective_is_lost,
            "train_step": objective_is_lost,
            "on_train_start": "the plans that prediction needs would not be saved",
            "perform_actual_validation": "it would write turned labels; plan with reorient=false"
            if is_turned
            else None,
        }
        require_kept(type(self), reasons)
        if objective_is_lost and nnunet.has_custom_loss_classes(type(self)):
            raise InputError(f"{type(self).__name__} replaces nnU-Net's loss classes, so {objective_is_lost}.")

    def _install_exit_signal_handler(self) -> None:
        """nnU-Net 2.9 would take over SIGUSR1 and exit on it. Our training loop saves on it and continues."""
        if replaced_by(type(self), "run_training"):
            super()._install_exit_signal_handler()

    def _adopt_settings(self) -> None:
        """Our default rate and decay suit only our optimiser, so one that replaces it keeps nnU-Net's."""
        training, has_own_optimizer = self.settings.training, replaced_by(type(self), "configure_optimizers")
        is_default = {
            "lr": "lr" in self.settings.left_to_recipe,
            "weight_decay": training.weight_decay == Training().weight_decay,
        }
        for key, attribute in ATTRIBUTES.items():
            if not (has_own_optimizer and is_default.get(key)):
                setattr(self, attribute, getattr(training, key))

    def _settings_in_effect(self) -> Settings:
        """The recipe follows the length that a script or a subclass has given the run."""
        planned = self.settings.training
        values = {key: getattr(self, attribute) for key, attribute in ATTRIBUTES.items()}
        overwritten = {key: value for key, value in values.items() if value != getattr(planned, key)}
        is_resized = overwritten.keys() & {"epochs", "iterations_per_epoch"}
        reopened = dict.fromkeys(self.settings.left_to_recipe if is_resized else (), "auto")
        training = planned.model_copy(update=reopened | overwritten)
        return self.recipe_rule.completed(self.settings.model_copy(update={"training": training}))

    def _step_schedule(self) -> StepSchedule:
        return StepSchedule(lambda: (self.optimizer, self._settings_in_effect().training))

    # The network, the loss and the optimiser

    @classmethod
    def build_network_architecture(
        cls,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        configuration = configuration_manager.configuration
        sized = ConfigurationManager({**configuration, "architecture": architecture_for(cls.family, configuration)})
        return nnUNetTrainer.build_network_architecture(
            plans_manager, sized, num_input_channels, num_output_channels, enable_deep_supervision
        )

    def initialize(self) -> None:
        prepare_process(self.device)
        self.seeds.seed_weights()
        super().initialize()
        start_from_background(self.network, self.label_manager.has_regions, self.settings.training.foreground_odds)
        self._untrained_weights = fine_tuning.summary_of(self.network)
        if (network := nnunet.take_compiled_network(self)) and compiles(self.settings, self.device):
            modules = [network, self.counts, *([self.loss] if isinstance(self.loss, DeepSupervisionLoss) else [])]
            # Another network's own dropout could not be switched off for the check.
            self.compilation.start(modules, joins_kernels=has_regions(network))
        if should_use_channels_last(self.device, self.compilation.is_requested):
            use_channels_last(nnunet.get_bare_network(self))
            match_state_layout(self.optimizer)

    def _task(self) -> Task:
        labels = self.label_manager
        return Task(self.num_input_channels, labels.num_segmentation_heads, labels.has_regions, labels.ignore_label)

    def _build_loss(self) -> nn.Module:
        if nnunet.has_custom_loss_classes(type(self)):
            return super()._build_loss()
        return self.objective.build_loss(self._task(), self.is_ddp)

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, Any]:
        optimizer = build_optimizer(self.network, self._settings_in_effect().training)
        return optimizer, self._step_schedule()

    # The data

    @property
    def dataset_class(self) -> Any:
        return self._dataset_class

    @dataset_class.setter
    def dataset_class(self, stored: Any) -> None:
        self._dataset_class = stored and TurnedDatasetClass(stored, self.turner)

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> AugmentationGeometry:
        stock = AugmentationGeometry(*super().configure_rotation_dummyDA_mirroring_and_inital_patch_size())
        geometry = stock.following(self._settings_in_effect())
        # nnU-Net's predictor takes None for no mirroring, and crashes on an empty tuple.
        self.inference_allowed_mirroring_axes = geometry.mirror_axes or None
        return geometry

    def do_split(self) -> tuple[list[str], list[str]]:
        if self.fold != "all":
            ensure_split(self.data, self.print_to_log_file)
        held_out = held_out_cases(self.data.dataset)
        training, validation = ([case for case in cases if case not in held_out] for cases in super().do_split())
        return training, validation

    def _fold_cases(self) -> FoldCases:
        if self._cases is None:
            training, validation = self.do_split()
            self._cases = {"train": sorted(map(str, training)), "val": sorted(map(str, validation))}
        return self._cases

    def get_dataloaders(self) -> tuple[Any, Any]:
        if self.is_cascaded:
            require_previous_stage(Path(self.folder_with_segs_from_previous_stage), self._fold_cases())
        hooks = "get_training_transforms", "get_validation_transforms"
        if any(overrides(type(self), hook) or hook in vars(self) for hook in hooks):
            self.print_to_log_file("This trainer has its own transforms. They run in nnU-Net's workers, with no seed.")
            return super().get_dataloaders()
        geometry = AugmentationGeometry(*self.configure_rotation_dummyDA_mirroring_and_inital_patch_size())
        sampling = Sampling(
            configuration=self.configuration_manager,
            labels=self.label_manager,
            batch_size=self.batch_size,
            foreground_share=self.oversample_foreground_percent,
            is_probabilistic=self.probabilistic_oversampling,
            target_scales=nnunet.get_deep_supervision_scales(self),
            seeds=self.seeds,
            device=self.device,
            clamp_foreground_patches=self.settings.training.clamp_foreground_patches,
        )
        training, validation = self.get_tr_and_val_datasets()
        return (
            sampling.training_loader(training, self.data, self._settings_in_effect(), geometry, self._steps_taken()),
            sampling.validation_loader(validation, self.current_epoch * self.num_val_iterations_per_epoch),
        )

    # The run

    def _steps_taken(self) -> int:
        return self.current_epoch * self.num_iterations_per_epoch + len(self.state.epoch_outputs)

    def run_training(self) -> None:
        """Trains to the last epoch, or until SIGINT or SIGTERM, which end the process after a checkpoint."""
        folder = Path(self.output_folder)
        lock: AbstractContextManager = exclusive(folder, "training") if self.is_first_rank else nullcontext()
        try:
            with lock:
                self.on_train_start()
                with SignalRequests(self.device) as signals:
                    while self.current_epoch < self.num_epochs:
                        self._run_epoch(signals)
                    self.on_train_end()
                    if (number := signals.take()) in STOP:
                        raise SystemExit(128 + number)
        except Diverged as error:
            raise InputError(advice.after_divergence(folder, self.current_epoch, str(error))) from error
        except torch.OutOfMemoryError as error:
            raise InputError(advice.after_running_out_of_memory(self.data, self._task(), self.device)) from error
        finally:
            # torch reports a worker's death from a signal handler, so any of these can raise. None may be skipped.
            with ExitStack() as ending:
                ending.callback(self.checkpoint_writer.wait)
                ending.callback(close_loaders, self.dataloader_train, self.dataloader_val)
                ending.callback(self.progress.stop)

    def _run_epoch(self, signals: SignalRequests) -> None:
        """nnU-Net's, except that it can be left and entered again at any step."""
        self.on_epoch_start()
        self.on_train_epoch_start()
        while len(outputs := self.state.epoch_outputs) < self.num_iterations_per_epoch:
            self.state.step = self._steps_taken()
            if overrides(type(self), "train_step"):
                self._begin_step()
            outputs.append(self.train_step(next(self.dataloader_train)))
            self.progress.advance(self.progress_task)
            self._save_if_wanted(signals.take(len(outputs)))
        self.on_train_epoch_end(outputs)
        with torch.no_grad():
            self.on_validation_epoch_start()
            outputs = []
            for index in range(self.num_val_iterations_per_epoch):
                outputs.append(self.validation_step(next(self.dataloader_val)))
                self._save_if_wanted(signals.take(index))
            self.on_validation_epoch_end(outputs)
        self.state.epoch_outputs = []
        with self.checkpoint_writer.in_background():
            self.on_epoch_end()

    def _save_if_wanted(self, signal_number: int) -> None:
        if signal_number or self.checkpoint_writer.is_due:
            # nnU-Net stores the epoch after the present one, and this one is still to be finished.
            self.current_epoch -= 1
            try:
                self.save_checkpoint(str(Path(self.output_folder, LATEST)))
            finally:
                self.current_epoch += 1
        if signal_number in STOP:
            if self.is_ddp:
                # When one rank exits, the launcher kills the others, and the first may still be writing.
                dist.barrier()
            self.print_to_log_file(f"Stopped after step {self._steps_taken()}. Run again with --c to go on.")
            raise SystemExit(128 + signal_number)

    def on_train_start(self) -> None:
        if not self.was_initialized:
            self.initialize()
        if self.state.phase is Phase.TO_RESUME and not replaced_by(type(self), "load_checkpoint"):
            # nnU-Net finds nothing if the run was killed just as the latest checkpoint became the previous one.
            self.load_checkpoint(str(Path(self.output_folder, PREVIOUS)))
        if self.state.phase is not Phase.UNDER_WAY and not self.current_epoch:
            self._begin_fold()
        self.guard = DivergenceGuard(self.network, self.state.skipped_steps)
        if self.is_first_rank:
            self._prepare_folders()
        if self.is_ddp:
            dist.barrier()
        self.dataloader_train, self.dataloader_val = self.get_dataloaders()
        self._require_sides_kept(self.inference_allowed_mirroring_axes or ())
        self.set_deep_supervision_enabled(self.enable_deep_supervision)
        self.print_plans()
        self.print_to_log_file(f"mirror_axes: {self.inference_allowed_mirroring_axes}; precision: {self.dtype}")
        if overrides(type(self), "plot_network_architecture"):
            self.plot_network_architecture()
        if is_cuda(self.device) and family_of(self.data.configuration) is SCANEXT:
            for operator, verdict in choose_kernels(self.device, self.dtype).items():
                self.print_to_log_file(f"The Triton kernel for {operator} is {verdict}.")
        nnunet.save_debug_information(self)
        total = self.num_epochs * self.num_iterations_per_epoch
        self.progress.reset(self.progress_task, total=total, completed=self._steps_taken())
        self.progress.start()

    def _require_sides_kept(self, mirrored: Sequence[Any]) -> None:
        if crossed := set(mirrored) & set(self.settings.sided_axes) - set(
            self._settings_in_effect().training.mirror_axes
        ):
            raise InputError(
                f"{type(self).__name__} mirrors axis {min(crossed)}, along which two classes are each other's mirror "
                "image. Add nnUNetTrainerNoMirroring to its bases, or name that axis in the plans' mirror_axes."
            )

    def _begin_fold(self) -> None:
        """Not for a fold that is under way, which may finish on the data that it began with."""
        if self.is_first_rank:
            require_fresh(self.data)
        is_fine_tuned = self._untrained_weights not in ([], fine_tuning.summary_of(self.network))
        if (initial := self.settings.initial_weights) and not is_fine_tuned:
            channels = input_names(self.dataset_json, self.num_input_channels)
            architecture = self.data.configuration["architecture"]
            fine_tuning.load_initial_weights(nnunet.get_bare_network(self), architecture, initial, channels)
            self.print_to_log_file(f"Starting from the weights in {initial.path}")
            is_fine_tuned = True
        if self.settings.data:
            fine_tuning.require_same_start(self.model_folder, self.fold, self.settings.data, is_fine_tuned)
            stored = self.plans_manager.plans["configurations"][self.configuration_name][SETTINGS_KEY]
            stored["data"]["started_from_other_weights"] = is_fine_tuned

    def _prepare_folders(self) -> None:
        folder = Path(self.output_folder)
        remove_staged_checkpoints(folder)
        if not self._steps_taken() and (archive := set_earlier_run_aside(folder, Path(self.log_file))):
            self.print_to_log_file(f"This fold had results and --c was not given. They are now in {archive}")
        self.dataset_class.unpack_dataset(self.preprocessed_dataset_folder)
        self.model_folder.write_description(self.plans_manager.plans, self.dataset_json, self.data.folder.parent)
        write_json(self.model_folder.path / APPEARANCES, sample_appearances(self.data))

    def on_epoch_start(self) -> None:
        super().on_epoch_start()
        # A resumed epoch counts the time that it had before.
        self.logger.get_value("epoch_start_timestamps", None)[-1] -= self.state.epoch_seconds
        self.state.epoch_seconds = 0

    def on_train_epoch_start(self) -> None:
        self.replayer.begin_phase()
        self.lr_scheduler: Any = self.lr_scheduler or self._step_schedule()
        super().on_train_epoch_start()
        self.state.step = self._steps_taken()

    def _begin_step(self) -> None:
        """A scheduler of a subclass's is stepped by the epoch, as in nnU-Net."""
        self.seeds.seed_step(self.state.step, self.device)
        if isinstance(self.lr_scheduler, StepSchedule):
            self.lr_scheduler.go_to(self.state.step)

    def _step(self) -> step.Step:
        """Made anew each time, since a script may replace any of these parts."""
        is_mixed_on_cuda = is_cuda(self.device) and self.dtype != torch.float32
        is_known = family_of(self.data.configuration) and not overrides(type(self), "build_network_architecture")
        return step.Step(
            network=self.network,
            objective=self.objective,
            loss=self.loss,
            counts=self.counts,
            optimizer=self.optimizer,
            scaler=self.grad_scaler,
            compilation=self.compilation,
            dtype=self.dtype,
            max_gradient_norm=self.settings.training.max_gradient_norm,
            casts_weights=is_mixed_on_cuda and bool(is_known),
        )

    def train_step(self, batch: dict) -> dict[str, Tensor]:
        """Returns the loss as a tensor on the device. An override may return NumPy's values, as nnU-Net's does."""
        data, target = step.on_device(batch, self.device)
        self._begin_step()
        parts = self._step()
        self.compiled_check.before_step(parts, data, target)
        outputs = self.replayer.run("training", parts, data, target)
        self.guard.note(outputs["loss"], outputs["was_taken"], data)
        self.state.step += 1
        return {"loss": outputs["loss"]}

    def on_train_epoch_end(self, train_outputs: list[dict]) -> None:
        outputs = step.to_host(train_outputs)
        super().on_train_epoch_end([output for output in outputs if isfinite(output["loss"])] or outputs)
        if self.guard.skipped:
            self.print_to_log_file(f"Steps skipped so far for gradients that were not finite: {self.guard.skipped}")

    def validation_step(self, batch: dict) -> dict[str, Tensor]:
        return self.replayer.run("validation", self._step(), *step.on_device(batch, self.device))

    def on_validation_epoch_end(self, val_outputs: list[dict]) -> None:
        super().on_validation_epoch_end(step.to_host(val_outputs))

    def on_train_end(self) -> None:
        close_loaders(self.dataloader_train, self.dataloader_val)
        self.replayer.release()
        # nnU-Net's export needs the plot, so it comes before the checkpoint that marks the training as finished.
        if self.is_first_rank:
            self.logger.local_logger.plot_progress_png(self.output_folder, now=True)
        super().on_train_end()
        if self.is_first_rank:
            for path in find_checkpoint_files(Path(self.output_folder, PREVIOUS)):
                path.unlink()
        self.state.phase = Phase.UNDER_WAY

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        """Predicts the fold's validation cases, and writes the files that nnU-Net's validation writes."""
        validate(self, save_probabilities)

    # Checkpoints

    def save_checkpoint(self, filename: str) -> None:
        require_finite_weights(self.network)
        plans, in_effect = deepcopy(self.plans_manager.plans), self._settings_in_effect().training
        stored = plans["configurations"][self.configuration_name][SETTINGS_KEY]
        stored["training"] |= in_effect.model_dump(mode="json", include={*ATTRIBUTES, *self.settings.left_to_recipe})
        seconds = time() - self.logger.get_value("epoch_start_timestamps", -1) if self.state.epoch_outputs else 0
        plans[SETTINGS_KEY] = describe_run(self.seeds.seed, self.device, self._fold_cases())
        plans[SETTINGS_KEY] |= self.state.record(seconds, self.guard.skipped)
        nnunet.put_plans_in_checkpoints(self, plans)
        self.checkpoint_writer.write(
            Path(filename), super().save_checkpoint, expects_file=self.is_first_rank and not self.disable_checkpointing
        )

    def _checkpoint_to_resume(self) -> Path | None:
        for line in set_damaged_aside(Path(self.output_folder)) if self.is_first_rank else ():
            self.print_to_log_file(line)
        if self.is_ddp:
            dist.barrier()
        if path := furthest_checkpoint(Path(self.output_folder)):
            self.print_to_log_file(f"Going on from {path.name}")
        return path

    def load_checkpoint(self, filename_or_checkpoint: str) -> None:
        """When training is to go on, the fold's furthest sound checkpoint stands in for the one named."""
        named = find_checkpoint(Path(filename_or_checkpoint)) or Path(filename_or_checkpoint)
        is_own = named.parent == Path(self.output_folder)
        if not (path := self._checkpoint_to_resume() if is_own and self.state.phase is Phase.TO_RESUME else named):
            return
        if not is_valid_checkpoint(path):
            raise InputError(f"{path} is damaged. With --c, training goes on from the checkpoint before it.")
        require_loadable_by_trainer(path)
        record = record_in(read_checkpoint(path))
        self.replayer.release()
        super().load_checkpoint(str(path))
        match_state_layout(self.optimizer)
        if is_own and "split" in record:
            require_same_split(record["split"], self._fold_cases(), path.parent)
        nnunet.forget_unfinished_epoch(self)
        self.state = RunState.restored(record, self.device)
