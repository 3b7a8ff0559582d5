"""Builds the network that plans name. Plans come with shared models, so they may name only trusted code."""

import os
import pydoc
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dynamic_network_architectures.architectures as stock_networks
from nnunetv2.utilities.find_class_by_name import recursive_find_python_class
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from ..core.errors import InputError

TRUSTED_PACKAGES = ("torch.nn", "dynamic_network_architectures", "nnunetv2", "nnunet_ext")
# Not a setting in the plans, since the plans are what is not trusted.
TRUST_VARIABLE = "nnUNet_ext_trusted_packages"


def _is_trusted(dotted_name: str) -> bool:
    added = os.environ.get(TRUST_VARIABLE, "").replace(",", " ").split()
    return any(f"{dotted_name}.".startswith(f"{package}.") for package in (*TRUSTED_PACKAGES, *added))


def _require_trusted_module(name: str) -> None:
    # By the name first, since looking it up imports it.
    if not _is_trusted(name):
        raise InputError(
            f"The plans name {name}, which is not in a trusted package. If you trust it, add the package to the "
            f"environment variable {TRUST_VARIABLE}."
        )
    # nnU-Net searches its own networks for a class that has moved.
    found = pydoc.locate(name) or recursive_find_python_class(
        str(Path(stock_networks.__file__).parent), name.rpartition(".")[2], stock_networks.__name__
    )
    if not (isinstance(found, type) and issubclass(found, nn.Module) and _is_trusted(found.__module__)):
        raise InputError(f"The plans name {name}, which is no nn.Module class of a trusted package.")


def require_trusted_network(architecture: Mapping[str, Any]) -> None:
    layers = [architecture["arch_kwargs"][argument] for argument in architecture["_kw_requires_import"]]
    for name in (architecture["network_class_name"], *filter(None, layers)):
        _require_trusted_module(str(name))


def require_nnunets_own_steps(plans: PlansManager, configuration: ConfigurationManager) -> None:
    """nnU-Net finds these by name among its own modules, and would also take anything that those have imported."""
    steps = {"image_reader_writer": plans.image_reader_writer_class, "label_manager": plans.label_manager_class}
    steps["preprocessor_name"] = configuration.preprocessor_class
    for key in ("resampling_fn_data", "resampling_fn_seg", "resampling_fn_probabilities"):
        steps[key] = getattr(configuration, key).func
    for key, step in steps.items():
        if not getattr(step, "__module__", "").startswith("nnunetv2."):
            raise InputError(f"The plans' {key} does not name a part of nnU-Net.")


def build_network(architecture: Mapping[str, Any], channels: int, classes: int, **options: bool) -> nn.Module:
    """`options` are those of nnU-Net's `get_network_from_plans`."""
    require_trusted_network(architecture)
    named = (architecture[key] for key in ("network_class_name", "arch_kwargs", "_kw_requires_import"))
    return get_network_from_plans(*named, channels, classes, **options)
