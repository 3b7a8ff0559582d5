"""What a checkpoint records about the run that made it."""

import hashlib
import json
import os
import platform
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import torch
import torch.distributed as dist

from ..core.device import name_of
from .settings import SETTINGS_KEY
from .split_file import FoldCases

PACKAGES = ("nnunet-ext", "nnunetv2", "torch", "dynamic-network-architectures", "batchgeneratorsv2", "numpy")


def record_in(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """It lies within the checkpoint's copy of the plans, where nnU-Net's tools pass it by. Stock's have none."""
    return checkpoint["init_args"].get("plans", {}).get(SETTINGS_KEY, {})


def describe_run(seed: int, device: torch.device, split: FoldCases) -> dict[str, Any]:
    return {
        "versions": {"python": platform.python_version(), **{name: version(name) for name in PACKAGES}},
        "seed": seed,
        "hardware": {
            "device": name_of(device),
            "processes": dist.get_world_size() if dist.is_initialized() else 1,
            "cores": os.cpu_count(),
            "threads": torch.get_num_threads(),
            "platform": platform.platform(),
        },
        "split": split,
        "split_sha256": hashlib.sha256(json.dumps(split, sort_keys=True).encode()).hexdigest(),
    }
