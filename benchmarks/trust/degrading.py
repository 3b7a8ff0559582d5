"""Ways in which a scan goes wrong. Each takes a (D, H, W) channel and a severity from 0 to 3."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy.ndimage import gaussian_filter, shift, zoom


def noisy(image, severity, rng):
    return image + (0.3 + 1.2 * severity) * image.std() * rng.standard_normal(image.shape)


def blurred(image, severity, rng):
    return gaussian_filter(image, [0, *[1 + 3 * severity] * 2])


def ghosted(image, severity, rng):
    """As when the patient moves."""
    echo = shift(
        image, [0, *rng.choice([-1, 1], 2) * rng.uniform(3, 10, 2) * max(1, severity)], order=1, mode="nearest"
    )
    return image + (0.25 + 0.3 * min(1, severity)) * (echo - image)


def shaded(image, severity, rng):
    """As by a coil's uneven sensitivity."""
    field = zoom(rng.standard_normal((2, 3, 3)), np.divide(image.shape, (2, 3, 3)), order=2)
    return image * np.exp((0.4 + 0.8 * severity) * field)


DEGRADATIONS = (noisy, blurred, ghosted, shaded)
SEVERITIES = {"mild": (0, 1), "severe": (1, 3)}


def degrade(channels: list[Path], targets: list[Path], kind: int, severities: tuple[float, float], seed: int) -> None:
    """Every channel in the same way."""
    for source, target in zip(channels, targets, strict=True):
        image, rng = sitk.ReadImage(source), np.random.default_rng(seed)
        voxels = DEGRADATIONS[kind](sitk.GetArrayFromImage(image).astype(np.float32), rng.uniform(*severities), rng)
        damaged = sitk.GetImageFromArray(voxels.astype(np.float32))
        damaged.CopyInformation(image)
        sitk.WriteImage(damaged, target)
