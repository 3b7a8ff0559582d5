"""Reading plans, and telling how two differ."""

from collections.abc import Mapping
from typing import Any

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from .migration import migrate_plans

PLANNER_NAME = "nnunet-ext"
# nnU-Net 2.0 to 2.2 described the network with these. They mean nothing beside an `architecture` entry.
OLD_NETWORK_KEYS = (
    *("UNet_class_name", "UNet_base_num_features", "unet_max_num_features", "num_pool_per_axis"),
    *("n_conv_per_stage_encoder", "n_conv_per_stage_decoder", "pool_op_kernel_sizes", "conv_kernel_sizes"),
)


def resolve(plans: Mapping[str, Any], name: str) -> dict[str, Any]:
    """A copy of a configuration, in the present format and with everything that it inherits."""
    configuration = PlansManager(migrate_plans(plans)).get_configuration(name).configuration
    return {key: value for key, value in configuration.items() if key not in OLD_NETWORK_KEYS}


def is_from_our_planner(plans: Mapping[str, Any]) -> bool:
    return plans.get("experiment_planner_used") == PLANNER_NAME


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    found = []
    for key in {**before, **after}:
        old, new = before.get(key), after.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            found += differences(old, new)
        elif old != new:
            found.append(f"{key} {old} -> {new}")
    return found
