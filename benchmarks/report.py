"""Markdown tables, and the line that says what they were measured on."""

import os
import platform
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import torch

from nnunet_ext.core.threads import allowed_threads


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def hardware(device: str) -> str:
    names = (
        re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) if platform.system() == "Linux" else []
    )
    gpu = f"{torch.cuda.get_device_name()}, " if device == "cuda" else ""
    processor = names[0] if names else platform.processor()
    cores = f"{allowed_threads()} of {os.cpu_count()} cores of {processor}"
    return f"{gpu}{cores}, torch {torch.__version__}, nnunetv2 {version('nnunetv2')}"


def against(value: float, target: float | None, digits: int = 2) -> str:
    """A figure that must not exceed its target, if it has one."""
    missed = target is not None and not value <= target
    return f"{value:.{digits}f}" + (f" MISSED {target:.4g}" if missed else "")


def at_least(value: float, target: float | None, digits: int = 2) -> str:
    """A figure that must reach its target, if it has one."""
    missed = target is not None and not value >= target
    return f"{value:.{digits}f}" + (f" MISSED {target:g}" if missed else "")


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(title: str, columns: Sequence[str]) -> None:
    print(f"\n{title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))
