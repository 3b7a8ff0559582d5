"""Starts a network from another model's weights, whose channels and classes may differ."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.checkpoint_names import find_checkpoint_files
from ..core.errors import InputError
from ..core.files import sha256_of
from ..store import folders
from ..store.checkpoint_file import compute_weights_digest, read_checkpoint
from ..store.checksums import is_valid_checkpoint
from ..store.model_folder import ModelFolder
from ..store.networks import build_network
from ..store.settings import InitialWeights, TrainingData

HEADS = ".seg_layers."


def find_source(initial: InitialWeights) -> Path:
    """Where the plans say, or in the same place under this machine's results folder, in either checkpoint format."""
    stated = Path(initial.path)
    relocated = Path(os.environ.get(folders.RESULTS, ""), *stated.parts[-4:])
    candidates = [*find_checkpoint_files(stated), *find_checkpoint_files(relocated)]
    for path in filter(is_valid_checkpoint, candidates):
        if initial.sha256 in (compute_weights_digest(read_checkpoint(path)), sha256_of(path)):
            return path
    raise InputError(
        f"These plans start from the weights in {stated}, which {'has changed' if candidates else 'is missing'}. "
        "Restore that file, or plan again under another name."
    )


def mix_channels(weight: Tensor, old: Sequence[str], new: Sequence[str]) -> Tensor:
    """(out, old channels, ...) to (out, new channels, ...).

    A channel keeps the weights of its namesake. Any other gets those at its place if the number is the same, or else
    their mean. The scale keeps the layer's response to equal channels.
    """
    columns = []
    for place, name in enumerate(new):
        if old.count(name) == new.count(name) == 1:
            columns.append(weight[:, old.index(name)])
        else:
            columns.append(weight[:, place] if len(old) == len(new) else weight.mean(1))
    return torch.stack(columns, 1) * (len(old) / len(new))


def _input_weights(architecture: Mapping[str, Any], channels: int) -> set[str]:
    """Those whose shape depends on the number of channels."""
    with torch.device("meta"):
        one, other = (build_network(architecture, count, 2).state_dict() for count in (channels, channels + 1))
    return {name for name in one if one[name].shape != other[name].shape}


def load_initial_weights(
    network: nn.Module, architecture: Mapping[str, Any], initial: InitialWeights, channels: Sequence[str]
) -> None:
    """The heads stay untrained, as in nnU-Net."""
    source, state = read_checkpoint(find_source(initial))["network_weights"], network.state_dict()
    input_weights = _input_weights(architecture, len(channels))
    for name, target in state.items():
        if HEADS in name:
            continue
        weight = source.get(name)
        if weight is not None and name in input_weights:
            takes_channels = weight.ndim > 1 and weight.shape[1] == len(initial.channels)
            weight = mix_channels(weight, initial.channels, channels) if takes_channels else target
        if weight is None or weight.shape != target.shape:
            raise InputError(f"The weights in {initial.path} do not fit this network at {name}.")
        target.copy_(weight)


def summary_of(network: nn.Module) -> list[float]:
    """Enough to tell later whether other weights have been loaded."""
    return torch.stack([weight.detach().abs().max() for weight in network.parameters()]).tolist()


def require_same_start(model: ModelFolder, fold: int | str, recorded: TrainingData, is_fine_tuned: bool) -> None:
    has_other_folds = any(path.parent != model.fold(fold) for path in model.checkpoints())
    if has_other_folds and is_fine_tuned != recorded.started_from_other_weights:
        raise InputError(
            f"The other folds of {model.name} started from {'scratch' if is_fine_tuned else 'trained weights'}, so "
            "this one must too. `nnunet-ext plan --like` makes plans under which every fold is fine-tuned."
        )
