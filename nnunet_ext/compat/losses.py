"""The parts of nnU-Net's losses that differ between releases."""

from torch import Tensor

from .release import IS_NNUNET_2_8


def sum_across_ranks(tensor: Tensor) -> Tensor:
    """Return the differentiable sum of `tensor` over all ranks."""
    if IS_NNUNET_2_8:
        from nnunetv2.utilities.ddp_allgather import AllGatherGrad

        return AllGatherGrad.apply(tensor).sum(0)
    from nnunetv2.utilities.ddp import AllReduceGrad

    return AllReduceGrad.apply(tensor)


def get_masked_bce_weight(region_count: int, average_over_regions: bool) -> float:
    """Return the `weight_ce` that makes `DC_and_BCE_loss` average or sum over regions when it has an ignore label.

    With a weight of 1, nnU-Net 2.8 sums and 2.9 averages.
    """
    if IS_NNUNET_2_8:
        return 1 / region_count if average_over_regions else 1
    return 1 if average_over_regions else region_count
