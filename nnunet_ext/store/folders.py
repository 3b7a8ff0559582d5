"""nnU-Net's three folders, and what lies in them."""

import os
import re
from pathlib import Path

from ..core.errors import InputError

RAW, PREPROCESSED, RESULTS = "nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"


def root(variable: str) -> Path:
    if not os.environ.get(variable):
        raise InputError(f"The environment variable {variable} is not set; point it at nnU-Net's folder of that name.")
    return Path(os.environ[variable])


def _datasets() -> list[str]:
    roots = [root(variable) for variable in (RAW, PREPROCESSED, RESULTS) if os.environ.get(variable)] or [root(RAW)]
    return sorted({path.name for folder in roots for path in folder.glob("Dataset[0-9]*") if path.is_dir()})


def datasets_matching(name_or_id: str) -> list[str]:
    pattern = rf"Dataset{int(name_or_id):03d}(\D.*)?" if name_or_id.isdecimal() else re.escape(name_or_id)
    return [name for name in _datasets() if re.fullmatch(pattern, name)]


def dataset_name(name_or_id: str) -> str:
    """`4` or `Dataset004_Hippocampus` to the latter, if such a folder exists."""
    matches = datasets_matching(name_or_id)
    if len(matches) > 1:
        raise InputError(f"Dataset {name_or_id} is ambiguous: {', '.join(matches)}. Each needs its own ID.")
    if not matches:
        raise InputError(
            f"No dataset {name_or_id} in nnU-Net's folders; they hold: {', '.join(_datasets()) or 'none'}."
        )
    return matches[0]


def dataset_id(name: str) -> int:
    return int(re.findall(r"\d+", name)[0])
