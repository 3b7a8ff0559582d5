"""A trained model: its plans, and one network for each fold."""

import inspect
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nnunetv2.utilities.label_handling.label_handling import LabelManager, determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from ..compat.checkpoint_names import find_checkpoint
from ..compat.preprocessing import get_target_spacing
from ..compat.release import PREDICTION_SIGNATURES, require_signatures
from ..core.errors import InputError
from ..core.threads import map_in_threads
from ..network_architectures import SCANeXt, ThreeDTU
from ..planning.trainer_lookup import PLAIN_TRAINERS, find_trainer
from ..store.checkpoint_file import read_checkpoint
from ..store.checksums import is_valid_checkpoint
from ..store.fold_folder import FINAL
from ..store.model_folder import ModelFolder
from ..store.networks import build_network, require_nnunets_own_steps, require_trusted_network

Fold = int | str
UNET_MODULE = "dynamic_network_architectures.architectures.unet"


def is_stock_unet(network: nn.Module) -> bool:
    """Not a subclass, whose forward pass may be any other."""
    kind = type(network)
    return kind.__module__ == UNET_MODULE and kind.__name__ in ("PlainConvUNet", "ResidualEncoderUNet")


def is_ours(network: nn.Module) -> bool:
    return type(network) in (SCANeXt, ThreeDTU)


@dataclass(frozen=True)
class Model:
    folder: ModelFolder
    plans: PlansManager
    configuration: ConfigurationManager
    dataset_json: dict[str, Any]
    mirror_axes: tuple[int, ...]
    # By fold.
    networks: dict[Fold, nn.Module]

    @cached_property
    def labels(self) -> LabelManager:
        return self.plans.get_label_manager(self.dataset_json)

    @property
    def input_channels(self) -> int:
        return determine_num_input_channels(self.plans, self.configuration, self.dataset_json)

    @property
    def image_channels(self) -> int:
        return len(self.configuration.normalization_schemes)

    @property
    def first_stage_width(self) -> int:
        """nnU-Net's usual one, if the plans do not say. They may give one width for all stages."""
        widths = (self.configuration.network_arch_init_kwargs or {}).get("features_per_stage", 32)
        return widths if isinstance(widths, int) else widths[0]

    def spacing_for(self, image_spacing: Sequence[float]) -> list[float]:
        """Both in the plans' axis order."""
        return get_target_spacing(self.configuration.spacing, image_spacing)


def _build_network(trainer_name: str, model: Model) -> nn.Module:
    configuration, sizes = model.configuration, (model.input_channels, model.labels.num_segmentation_heads)
    architecture = configuration.configuration["architecture"]
    if trainer_name in PLAIN_TRAINERS:
        return build_network(architecture, *sizes, allow_init=False, deep_supervision=False)
    require_trusted_network(architecture)
    named = [architecture[key] for key in ("network_class_name", "arch_kwargs", "_kw_requires_import")]
    build = find_trainer(trainer_name).build_network_architecture
    takes_plans = "plans_manager" in inspect.signature(build).parameters
    return build(*((model.plans, configuration) if takes_plans else named), *sizes, enable_deep_supervision=False)


def _choose_folds(folder: Path, wanted: Sequence[Fold] | None, checkpoint: str) -> list[Fold]:
    directories = [path for path in folder.glob("fold_*") if find_checkpoint(path / checkpoint)]
    names = sorted(path.name.removeprefix("fold_") for path in directories)
    names = [name for name in names if name.isdecimal() or name == "all"]
    # As in nnU-Net, the fold that trained on everything does not join the others unasked.
    chosen = list(dict.fromkeys(map(str, wanted))) if wanted else [name for name in names if name != "all"] or names
    if not chosen or (missing := [name for name in chosen if name not in names]):
        which = f"fold {', '.join(missing)}" if chosen else "any fold"
        raise InputError(
            f"{folder} has no {checkpoint} for {which}; folds that have one: {', '.join(names) or 'none'}."
        )
    return [int(name) if name.isdecimal() else name for name in chosen]


def load_model(path: Path, folds: Sequence[Fold] | None = None, checkpoint: str = FINAL) -> Model:
    """Without `folds`, those that have the checkpoint."""
    require_signatures(PREDICTION_SIGNATURES)
    ModelFolder(path).require_trained()
    folder, chosen = ModelFolder(path.resolve()), _choose_folds(path, folds, checkpoint)
    files = {fold: folder.get_checkpoint_path(fold, checkpoint) for fold in chosen}
    for file, is_valid in zip(files.values(), map_in_threads(is_valid_checkpoint, files.values()), strict=True):
        if not is_valid:
            raise InputError(f"{file} is damaged: its checksums fail. Copy it again.")
    states = {fold: read_checkpoint(file) for fold, file in files.items()}
    first, plans = states[chosen[0]], PlansManager(folder.plans())
    # Folds of different lengths may have been trained with different mirrorings.
    mirrored = [set(state.get("inference_allowed_mirroring_axes") or ()) for state in states.values()]
    model = Model(
        folder,
        plans,
        plans.get_configuration(first["init_args"]["configuration"]),
        folder.dataset_json(),
        tuple(sorted(set.intersection(*mirrored))),
        {},
    )
    require_nnunets_own_steps(plans, model.configuration)
    network = _build_network(first["trainer_name"], model).eval().requires_grad_(False)
    for fold, state in states.items():
        model.networks[fold] = deepcopy(network) if model.networks else network
        try:
            model.networks[fold].load_state_dict(state["network_weights"])
        except RuntimeError as error:
            raise InputError(f"The weights of fold {fold} do not fit the network in {path / 'plans.json'}.") from error
    return model
