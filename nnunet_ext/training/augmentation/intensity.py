"""Intensity transforms on a stack (N, D, H, W) of single channels, with one parameter per channel."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

VOLUME = (1, 2, 3)
EPSILON = 1e-7
BLUR_REACH = 3
HIGHLIGHT_SHARE = 0.03


def to_device(values: Any, like: Tensor) -> Tensor:
    return torch.as_tensor(values).to(like.device, non_blocking=True)


def _per_channel(values: Any, like: Tensor) -> Tensor:
    return to_device(np.asarray(values, np.float32), like)[..., None, None, None]


def noise(x: Tensor, deviations_and_seeds: Sequence[tuple[float, int]]) -> Tensor:
    for channel, (deviation, seed) in zip(x, deviations_and_seeds, strict=True):
        generator = torch.Generator(x.device).manual_seed(seed)
        channel += torch.empty_like(channel).normal_(std=deviation, generator=generator)
    return x


def blur(x: Tensor, sigmas: Sequence[Sequence[float]]) -> Tensor:
    """A Gaussian along each axis, reflected at the edges and cut at the odd width nearest to 6σ + ½."""
    taps = np.arange(-BLUR_REACH, BLUR_REACH + 1)[:, None]
    for axis, sigma in zip(VOLUME, np.transpose(sigmas), strict=True):
        kernel = np.exp(-0.5 * (taps / sigma) ** 2) * (np.abs(taps) <= (6 * sigma + 0.5) // 2)
        weights, size = _per_channel(kernel / kernel.sum(0), x), x.shape[axis]
        padded = x.index_select(axis, to_device(np.pad(np.arange(size), BLUR_REACH, mode="reflect"), x))
        x = torch.zeros_like(x)
        for start, weight in enumerate(weights):
            x.addcmul_(padded.narrow(axis, start, size), weight)
    return x


def brightness(x: Tensor, factors: Sequence[float]) -> Tensor:
    return x.mul_(_per_channel(factors, x))


def contrast(x: Tensor, factors: Sequence[float]) -> Tensor:
    mean, low, high = x.mean(VOLUME, keepdim=True), x.amin(VOLUME, keepdim=True), x.amax(VOLUME, keepdim=True)
    return x.sub_(mean).mul_(_per_channel(factors, x)).add_(mean).clamp_(low, high)


def low_resolution(x: Tensor, scales: Sequence[Sequence[float]]) -> Tensor:
    for channel, scale in zip(x, scales, strict=True):
        size = [max(1, round(n * s)) for n, s in zip(channel.shape, scale, strict=True)]
        coarse = F.interpolate(channel[None, None], size, mode="nearest-exact")
        channel.copy_(F.interpolate(coarse, channel.shape, mode="trilinear")[0, 0])
    return x


def gamma(x: Tensor, exponents: Sequence[float]) -> Tensor:
    """A power of the intensities scaled to 0..1, then brought back to their mean and deviation."""
    deviation, mean = torch.std_mean(x, VOLUME, keepdim=True)
    x -= x.amin(VOLUME, keepdim=True)
    x.div_(x.amax(VOLUME, keepdim=True).clamp_min(EPSILON)).pow_(_per_channel(exponents, x))
    new_deviation, new_mean = torch.std_mean(x, VOLUME, keepdim=True)
    return x.sub_(new_mean).mul_(deviation / new_deviation.clamp_min(EPSILON)).add_(mean)


def inverted_gamma(x: Tensor, exponents: Sequence[float]) -> Tensor:
    return gamma(x.neg_(), exponents).neg_()


def highlights(x: Tensor, factors: Sequence[float]) -> Tensor:
    brightest = x.flatten(1).topk(round(HIGHLIGHT_SHARE * x[0].numel()) + 1, sorted=False).values
    return torch.where(x > brightest.amin(1)[:, None, None, None], x * _per_channel(factors, x), x)


# In the order in which they apply. Each may overwrite its input.
TRANSFORMS: Sequence[Callable[[Tensor, Any], Tensor]] = (
    noise,
    blur,
    brightness,
    contrast,
    low_resolution,
    inverted_gamma,
    gamma,
    highlights,
)
