"""The parts of nnU-Net's preprocessing that are private or differ between releases."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .release import IS_NNUNET_2_8

# nnU-Net 2.9 ensembles validation probabilities only among models whose saved plans name the same reader, and takes
# them to be in that reader's orientation. 2.8 does not compare the readers, and its models use the files' orientation.
ENSEMBLES_IN_READER_ORIENTATION = not IS_NNUNET_2_8


def normalize_image(preprocessor: Any, image: np.ndarray, mask: Any, configuration: Any, intensities: Any) -> Any:
    return preprocessor._normalize(image, mask, configuration, intensities)


def get_target_spacing(planned_spacing: Sequence[float | None], image_spacing: Sequence[float]) -> list[float]:
    """Return the 3D spacing after resampling. Both arguments are in the plans' axis order.

    The image keeps its spacing across the slices of a 2D configuration, and, since nnU-Net 2.9, along each axis whose
    planned spacing is null.
    """
    planned_in_3d = [None, *planned_spacing][-3:]
    return [own if planned is None else planned for planned, own in zip(planned_in_3d, image_spacing, strict=True)]


def get_fingerprint_reader_name(fingerprint: Mapping[str, Any]) -> str | None:
    """Return the reader in whose orientation the spacings and shapes are. Only nnU-Net 2.9 records it."""
    return fingerprint.get("image_reader_writer")
