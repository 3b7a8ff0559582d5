"""Damage to the previous stage's segmentation. It needs connected components, so it stays in the workers."""

from collections.abc import Sequence

import torch
from batchgeneratorsv2.transforms.nnunet.random_binary_operator import ApplyRandomBinaryOperatorTransform
from batchgeneratorsv2.transforms.nnunet.remove_connected_components import (
    RemoveRandomConnectedComponentFromOneHotEncodingTransform,
)
from numpy.random import Generator
from torch import Tensor


def perturb_previous_stage(labels: Tensor, foreground_labels: Sequence[int], rng: Generator) -> Tensor:
    """Draws from `rng` whether to apply each of nnU-Net's two transforms, which use the global generators."""
    morph, remove = rng.random() < 0.4, rng.random() < 0.2
    if not (morph or remove):
        return labels
    one_hot = torch.stack([labels == label for label in foreground_labels])
    # Built anew each time, because they shuffle their list of channels in place.
    channels = list(range(len(one_hot)))
    if morph:
        one_hot = ApplyRandomBinaryOperatorTransform(channels, strel_size=(1, 8), p_per_label=0.5)(image=one_hot)[
            "image"
        ]
    if remove:
        one_hot = RemoveRandomConnectedComponentFromOneHotEncodingTransform(
            channels, fill_with_other_class_p=0, dont_do_if_covers_more_than_x_percent=0.15, p_per_label=0.5
        )(image=one_hot)["image"]
    perturbed = torch.zeros_like(labels)
    for label, mask in zip(foreground_labels, one_hot, strict=True):
        perturbed[mask] = int(label)
    return perturbed
