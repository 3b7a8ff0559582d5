"""Brings plans of an earlier format up to the present one. The values here are history: never change them."""

from collections.abc import Mapping
from typing import Any

SETTINGS_KEY = "nnunet_ext"
FORMAT_VERSION = 4

# Format 1 left these in the code.
ARGUMENTS_IN_FORMAT_1 = {
    "nnunet_ext.network_architectures.SCANeXt": {
        "window_head_size": 16,
        "channel_head_size": 32,
        "mlp_ratio": 4,
        "gdfn_ratio": 2,
        "gcfn_ratio": 1,
        "bottleneck_ratio": 4,
    },
    "nnunet_ext.network_architectures.ThreeDTU": {"heads_per_plane": 5, "feed_forward_ratio": 4},
}
TRAINING_IN_FORMAT_1 = {
    "momentum": 0.99,
    "full_rate_width": 32,
    "decay_exponent": 0.9,
    "max_warmup_steps": 2500,
    "max_gradient_norm": 12.0,
    "foreground_odds": 0.04,
    "deep_supervision_decay": 0.5,
    "dice_smoothing": 1e-5,
}
TRAINING_IN_FORMAT_2 = {
    "optimizer": "adamw",
    "reorient": True,
    "max_rotation": 180.0,
    "augmented_share": 1.0,
    "patch_growth": [],
    "balance_classes": False,
    "min_recall": 0.0,
}
AUTO_IN_FORMAT_2 = {"precision": "nnunet", "mirror_axes": "all"}
# These two follow nnU-Net 2.8.
TRAINING_IN_FORMAT_3 = {"clamp_foreground_patches": True, "average_bce_over_regions": False}
# By format version, the settings whose values it changed for the same `plan` command.
CHANGED_DEFAULTS = {
    3: {*TRAINING_IN_FORMAT_2, *AUTO_IN_FORMAT_2, "lr", "dropout", "left_to_recipe"},
    4: {*TRAINING_IN_FORMAT_3, "sha256"},
}


def get_changed_defaults(plans: Mapping[str, Any]) -> set[str]:
    """Return the settings whose defaults have changed since the format of the stored `plans`."""
    stored_settings = (configuration.get(SETTINGS_KEY, {}) for configuration in plans["configurations"].values())
    stored_version = min(settings.get("format_version", FORMAT_VERSION) for settings in stored_settings)
    return {key for version, keys in CHANGED_DEFAULTS.items() if version > stored_version for key in keys}


def _format_2_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    training = settings.get("training", {})
    betas = [0.9, 0.999] if training.get("optimizer") == "adam" else [0.9, 0.95]
    return {**settings, "format_version": 2, "training": {**TRAINING_IN_FORMAT_1, "betas": betas, **training}}


def _format_3_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A model that was begun in format 2 has no `data`, so its further folds take their cases as they are stored."""
    training = {**TRAINING_IN_FORMAT_2, **settings.get("training", {})}
    training |= {key: value for key, value in AUTO_IN_FORMAT_2.items() if training.get(key, "auto") == "auto"}
    return {**settings, "format_version": 3, "training": training}


def _format_4_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {**settings, "format_version": 4, "training": {**TRAINING_IN_FORMAT_3, **settings.get("training", {})}}


def migrate_configuration(configuration: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves its argument as it is. Configurations that are up to date, or not ours, come back equal."""
    migrated = dict(configuration)
    architecture = configuration.get("architecture", {})
    implied = ARGUMENTS_IN_FORMAT_1.get(architecture.get("network_class_name"))
    if implied:
        arguments = dict(architecture.get("arch_kwargs", {}))
        arguments |= {name: value for name, value in implied.items() if name not in arguments}
        migrated["architecture"] = {**architecture, "arch_kwargs": arguments}
    if configuration.get(SETTINGS_KEY, {}).get("format_version") == 1:
        migrated[SETTINGS_KEY] = _format_2_settings(configuration[SETTINGS_KEY])
    if migrated.get(SETTINGS_KEY, {}).get("format_version") == 2:
        migrated[SETTINGS_KEY] = _format_3_settings(migrated[SETTINGS_KEY])
    if migrated.get(SETTINGS_KEY, {}).get("format_version") == 3:
        migrated[SETTINGS_KEY] = _format_4_settings(migrated[SETTINGS_KEY])
    return migrated


def migrate_plans(plans: Mapping[str, Any]) -> dict[str, Any]:
    configurations = {name: migrate_configuration(each) for name, each in plans["configurations"].items()}
    return {**plans, "configurations": configurations}
