"""The parts of `nnUNetTrainer` that are private or differ between releases."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from ..core.errors import InputError
from .release import IS_NNUNET_2_8

# The class attributes through which a subclass replaces parts of nnU-Net 2.9's loss.
LOSS_CLASS_ATTRIBUTES = () if IS_NNUNET_2_8 else ("dice_class", "dc_and_ce_class")
# The base classes of nnU-Net 2.9's variants that cannot be combined with our trainers, each with its replacement.
UNSUPPORTED_BASES = {
    "PGPSEfficiencyMixin": "for a progressive patch size, plan with --set patch_growth=0.25,0.45",
    "PretrainedTrainer": "to fine-tune, plan with --like MODEL",
}


def require_supported_bases(trainer_class: type) -> None:
    for base in trainer_class.__mro__:
        if base.__module__.startswith("nnunetv2.") and base.__name__ in UNSUPPORTED_BASES:
            raise InputError(
                f"{trainer_class.__name__} inherits from {base.__name__}, which cannot be combined with the trainers "
                f"of nnunet-ext; {UNSUPPORTED_BASES[base.__name__]}."
            )


def has_custom_loss_classes(trainer_class: type) -> bool:
    return any(getattr(trainer_class, name) is not getattr(nnUNetTrainer, name) for name in LOSS_CLASS_ATTRIBUTES)


def get_default_augmentation(configuration_manager: Any) -> tuple[Any, list[list[float]]]:
    """The geometry of augmentation and the scales of deep supervision of the default nnU-Net trainer."""
    trainer = SimpleNamespace(
        configuration_manager=configuration_manager, enable_deep_supervision=True, print_to_log_file=lambda line: None
    )
    geometry = nnUNetTrainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size(trainer)
    return geometry, nnUNetTrainer._get_deep_supervision_scales(trainer)


def get_global_rank(trainer: Any) -> int:
    """Return the rank among all processes of a fold. Since nnU-Net 2.9, `local_rank` counts within one node."""
    return trainer.local_rank if IS_NNUNET_2_8 else trainer.global_rank


def get_deep_supervision_scales(trainer: Any) -> list[list[float]] | None:
    return trainer._get_deep_supervision_scales()


def take_compiled_network(trainer: Any) -> Any:
    """Removes nnU-Net's wrapper, which has compiled nothing yet. Returns the network, or None if it had none."""
    if not trainer._do_i_compile():
        return None
    holder, name = (trainer.network, "module") if trainer.is_ddp else (trainer, "network")
    setattr(holder, name, get_bare_network(trainer))
    return getattr(holder, name)


def get_bare_network(trainer: Any) -> Any:
    network = trainer.network.module if trainer.is_ddp else trainer.network
    return getattr(network, "_orig_mod", network)


def save_debug_information(trainer: Any) -> None:
    trainer._save_debug_information()


def put_plans_in_checkpoints(trainer: Any, plans: Mapping[str, Any]) -> None:
    trainer.my_init_kwargs = {**trainer.my_init_kwargs, "plans": plans}


def forget_unfinished_epoch(trainer: Any) -> None:
    """It has logged some of its values, and will log them again."""
    log = trainer.logger.get_checkpoint()
    trainer.logger.load_checkpoint({key: values[: trainer.current_epoch] for key, values in log.items()})
    # nnU-Net writes the latest checkpoint before it notes a new best.
    trainer._best_ema = max(trainer.logger.get_value("ema_fg_dice", None), default=None)
