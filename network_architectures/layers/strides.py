import math
from collections.abc import Sequence


def total_stride(strides: Sequence[Sequence[int]]) -> list[int]:
    return [math.prod(stride[axis] for stride in strides) for axis in range(len(strides[0]))]


def require_multiple(patch_size: Sequence[int], multiples: Sequence[int]) -> None:
    for axis, (size, step) in enumerate(zip(patch_size, multiples, strict=True)):
        if size % step:
            below = size // step * step
            nearest = f"nearest are {below} and {below + step}" if below else f"nearest is {step}"
            raise ValueError(f"patch_size {tuple(patch_size)}: axis {axis} must be a multiple of {step}; {nearest}")
