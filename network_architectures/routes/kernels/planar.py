"""Large planar depthwise kernels, as banded matrix products on the tensor cores.

One row of a kernel acts on a row of the image as a banded matrix does. So a block of image rows times that matrix,
summed over the kernel's rows, is the correlation.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS = 64
SIZES = ["channels", "rows", "sample_rows", "height", "kernel_height", "kernel_width"]


@triton.jit
def _row_starts(
    row: tl.tensor, channel: tl.tensor, channels: tl.tensor, sample_rows: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """A channel's rows are numbered through all its planes and samples."""
    return ((row // sample_rows * channels + channel) * sample_rows + row % sample_rows) * width


@triton.jit
def _load_rows(
    image: tl.tensor,
    starts: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    dy: tl.tensor,
    rows: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    """The rows `dy` below the given ones, with zeros outside their plane."""
    y = row % height + dy
    is_inside = (row < rows) & (y >= 0) & (y < height) & (column < width)
    return tl.load(image + starts + dy * width + column, is_inside, other=0.0)


@triton.jit
def _band(first_column: tl.tensor, kernel_width: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """The columns that a block of columns depends on, starting at a whole block."""
    start = tl.maximum(first_column - kernel_width // 2, 0) // COLUMNS * COLUMNS
    return start, tl.minimum(first_column + COLUMNS + kernel_width // 2, width)


@triton.jit(do_not_specialize=[*SIZES, "direction"])
def _correlate(
    source: tl.tensor,
    kernels: tl.tensor,
    target: tl.tensor,
    channels: tl.tensor,
    rows: tl.tensor,
    sample_rows: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    kernel_height: tl.tensor,
    kernel_width: tl.tensor,
    direction: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    first_column, channel = tl.program_id(1) * COLUMNS, tl.program_id(2)
    block = tl.arange(0, COLUMNS)
    column = first_column + block[None, :]
    starts = _row_starts(row, channel, channels, sample_rows, width)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    band_start, band_stop = _band(first_column, kernel_width, width, COLUMNS)
    for first_source in range(band_start, band_stop, COLUMNS):
        tap = (first_source + block[:, None] - column) * direction + kernel_width // 2
        is_tap = (tap >= 0) & (tap < kernel_width)
        for kernel_row in range(kernel_height):
            dy = (kernel_row - kernel_height // 2) * direction
            values = _load_rows(source, starts, row, first_source + block[None, :], dy, rows, height, width)
            banded = tl.load(kernels + (channel * kernel_height + kernel_row) * kernel_width + tap, is_tap, other=0.0)
            total = tl.dot(values, banded, total, input_precision="ieee")
    tl.store(target + starts + column, total, (row < rows) & (column < width))


@triton.jit(do_not_specialize=SIZES)
def _sum_kernel_gradient(
    source: tl.tensor,
    gradient: tl.tensor,
    result: tl.tensor,
    channels: tl.tensor,
    rows: tl.tensor,
    sample_rows: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    kernel_height: tl.tensor,
    kernel_width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    kernel_row, channel = tl.program_id(0), tl.program_id(1)
    dy, block, tap = kernel_row - kernel_height // 2, tl.arange(0, COLUMNS)[None, :], tl.arange(0, TAPS)
    total = tl.zeros((TAPS,), tl.float32)
    for first_column in range(0, width, COLUMNS):
        band_start, band_stop = _band(first_column, kernel_width, width, COLUMNS)
        for first_source in range(band_start, band_stop, COLUMNS):
            banded = tl.zeros((COLUMNS, COLUMNS), tl.float32)
            for first_row in range(0, rows, ROWS):
                row = first_row + tl.arange(0, ROWS)[:, None]
                starts = _row_starts(row, channel, channels, sample_rows, width)
                values = _load_rows(source, starts, row, first_source + block, dy, rows, height, width)
                gradients = _load_rows(gradient, starts, row, first_column + block, 0, rows, height, width)
                banded = tl.dot(tl.trans(values), gradients, banded, input_precision="ieee")
            # A tap's gradient is the sum along its diagonal of the banded matrix's gradient.
            diagonal = first_column + block + tap[:, None] - kernel_width // 2 - first_source
            is_inside = (diagonal >= 0) & (diagonal < COLUMNS)
            total += tl.sum(tl.where(is_inside, tl.gather(banded, tl.where(is_inside, diagonal, 0), 0), 0.0), 1)
    tl.store(result + (channel * kernel_height + kernel_row) * kernel_width + tap, total, tap < kernel_width)


def _sizes(x: Tensor, kernels: Tensor) -> tuple[int, ...]:
    batch, channels, planes, height, width = x.shape
    return channels, batch * planes * height, planes * height, height, width, *kernels.shape[1:]


def _block_columns(x: Tensor) -> int:
    return 16 if x.shape[-1] <= 16 else 32


@torch.library.custom_op("nnunet_ext::planar_conv", mutates_args=())
def _convolve(x: Tensor, kernels: Tensor, direction: int) -> Tensor:
    """Dense (B, C, S, H, W) with dense (C, kh, kw) kernels of its type. A `direction` of -1 mirrors them."""
    result, sizes, columns = torch.empty_like(x), _sizes(x, kernels), _block_columns(x)
    channels, rows, *_ = sizes
    grid = triton.cdiv(rows, ROWS), triton.cdiv(x.shape[-1], columns), channels
    with torch.cuda.device_of(x):
        _correlate[grid](x, kernels, result, *sizes, direction, ROWS, columns)
    return result


def _empty_gradient(x: Tensor, kernels: Tensor, gradient: Tensor) -> Tensor:
    return torch.empty_like(kernels, dtype=torch.float32)


@torch.library.custom_op("nnunet_ext::planar_conv_kernel_gradient", mutates_args=())
def _kernel_gradient(x: Tensor, kernels: Tensor, gradient: Tensor) -> Tensor:
    result, (channels, kernel_height, kernel_width) = _empty_gradient(x, kernels, gradient), kernels.shape
    blocks = 2 * ROWS, _block_columns(x), max(32, triton.next_power_of_2(kernel_width))
    with torch.cuda.device_of(x):
        _sum_kernel_gradient[kernel_height, channels](x, gradient, result, *_sizes(x, kernels), *blocks)
    return result


def _remember(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
    (x, kernels), gradient = ctx.saved_tensors, gradient.contiguous()
    return _convolve(gradient, kernels, -1), _kernel_gradient(x, kernels, gradient), None


_convolve.register_fake(lambda x, kernels, direction: torch.empty_like(x))
_convolve.register_autograd(_backward, setup_context=_remember)
_kernel_gradient.register_fake(_empty_gradient)


def correlate_planes(x: Tensor, kernels: Tensor) -> Tensor:
    return _convolve(x.contiguous(), kernels.to(x.dtype).contiguous(), 1)
