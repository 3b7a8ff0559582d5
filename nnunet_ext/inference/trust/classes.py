"""From one voter's logits to a class for each voxel, and from classes to the dataset's structures."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...scans.meanings import structure_values
from ..model import Model

# Logits are worked on in slabs of about this many values.
SLAB_VALUES = 2**23


class Classes:
    """Class 0 is the background. Each other is a label, or a region where it is the last to be painted."""

    def __init__(self, model: Model) -> None:
        labels, self.structures = model.labels, structure_values(model.dataset_json)
        self._has_regions, self._heads = labels.has_regions, labels.num_segmentation_heads
        values = [0, *labels.regions_class_order] if labels.has_regions else range(self._heads)
        # (classes, structures).
        self.membership = np.array([[v != 0 and v in own for own in self.structures.values()] for v in values])
        self.dtype = np.min_scalar_type(len(values))

    def _of_slab(self, logits: Tensor) -> Tensor:
        winners = torch.zeros_like(logits[0], dtype=torch.int16, memory_format=torch.contiguous_format)
        if self._has_regions:
            for number, region in enumerate(logits, start=1):
                winners.masked_fill_(region > 0, number)
            return winners
        # On a CPU this takes a fraction of the time of an argmax over every voxel.
        is_foreground = logits[1:].amax(0) > logits[0]
        winners[is_foreground] = logits[:, is_foreground].max(0).indices.to(torch.int16)
        return winners

    def winners(self, output: Tensor, head: Callable[[Tensor], Tensor] | None) -> np.ndarray:
        """(D, H, W), from logits (K, D, H, W), or from the features that `head` turns into them."""
        slabs = output.split(max(1, SLAB_VALUES // (self._heads * output[0, 0].numel())), 1)
        winners = [self._of_slab(head(slab.float()) if head else slab) for slab in slabs]
        return torch.cat(winners).cpu().numpy().astype(self.dtype)
