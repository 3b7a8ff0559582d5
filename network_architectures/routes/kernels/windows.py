"""Window attention in one kernel, which finds each window's tokens in the grid and stores no scores."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Beyond these a window's tiles may not fit a small card's registers and shared memory.
MAX_TOKENS, MAX_HEAD_SIZE = 64, 32
# The backward pass has about this many programs. Each sums the bias's gradient over its windows.
PROGRAMS = 384
GEOMETRY = ["depth", "height", "width", "shift_z", "shift_y", "shift_x", "heads"]


@triton.jit
def _along_axis(
    window: tl.tensor, offset: tl.tensor, size: tl.tensor, shift: tl.tensor, EDGE: tl.constexpr
) -> tl.tuple:
    """Takes one axis off the window's number. Returns the rest, and the tokens' places before the cyclic shift."""
    windows = tl.cdiv(size, EDGE)
    return window // windows, (window % windows * EDGE + offset + shift) % (windows * EDGE)


@triton.jit
def _find_tokens(
    window: tl.tensor, size: tl.tuple, shift: tl.tuple, WINDOW: tl.constexpr, TOKENS: tl.constexpr
) -> tl.tuple:
    """Each token's voxel, whether it is real and not padding, and which pairs may attend to each other."""
    token = tl.arange(0, TOKENS)
    rest, x = _along_axis(window, token % WINDOW[2], size[2], shift[2], WINDOW[2])
    rest, y = _along_axis(rest, token // WINDOW[2] % WINDOW[1], size[1], shift[1], WINDOW[1])
    sample, z = _along_axis(rest, token // (WINDOW[1] * WINDOW[2]), size[0], shift[0], WINDOW[0])
    is_real = (token < WINDOW[0] * WINDOW[1] * WINDOW[2]) & (z < size[0]) & (y < size[1]) & (x < size[2])
    region = tl.where(is_real, 1 + 4 * (z < shift[0]) + 2 * (y < shift[1]) + (x < shift[2]), 0)
    voxel = ((sample * size[0] + z) * size[1] + y) * size[2] + x
    return voxel[:, None], is_real[:, None], region[:, None] == region[None, :]


@triton.jit
def _pair_offsets(WINDOW: tl.constexpr, TOKENS: tl.constexpr) -> tl.tuple:
    """Where each pair of tokens lies in one head's bias, whether it has a place there, and the size of that bias."""
    count, token = WINDOW[0] * WINDOW[1] * WINDOW[2], tl.arange(0, TOKENS)
    return token[:, None] * count + token[None, :], (token[:, None] < count) & (token[None, :] < count), count * count


@triton.jit
def _attention_weights(q: tl.tensor, k: tl.tensor, bias: tl.tensor, together: tl.tensor, scale: tl.tensor) -> tl.tensor:
    scores = tl.where(together, tl.dot(q, tl.trans(k), input_precision="ieee") * scale + bias, -float("inf"))
    exponentials = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    return exponentials / tl.sum(exponentials, 1, keep_dims=True)


@triton.jit(do_not_specialize=GEOMETRY)
def _forward(
    qkv: tl.tensor,
    biases: tl.tensor,
    result: tl.tensor,
    depth: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    shift_z: tl.tensor,
    shift_y: tl.tensor,
    shift_x: tl.tensor,
    heads: tl.tensor,
    WINDOW: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    window, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    channels, feature = heads * HEAD_SIZE, tl.arange(0, FEATURES)[None, :]
    pair, is_pair, pairs = _pair_offsets(WINDOW, TOKENS)
    bias = tl.load(biases + head * pairs + pair, is_pair, other=0.0)
    voxel, is_real, together = _find_tokens(window, (depth, height, width), (shift_z, shift_y, shift_x), WINDOW, TOKENS)
    channel, exists = head * HEAD_SIZE + feature, is_real & (feature < HEAD_SIZE)
    query = qkv + voxel * 3 * channels + channel
    q = tl.load(query, exists, other=0.0)
    k = tl.load(query + channels, exists, other=0.0)
    v = tl.load(query + 2 * channels, exists, other=0.0)
    weights = _attention_weights(q, k, bias, together, HEAD_SIZE**-0.5)
    tl.store(result + voxel * channels + channel, tl.dot(weights.to(v.dtype), v, input_precision="ieee"), exists)


@triton.jit(do_not_specialize=[*GEOMETRY, "windows"])
def _backward(
    qkv: tl.tensor,
    biases: tl.tensor,
    gradient: tl.tensor,
    qkv_gradient: tl.tensor,
    bias_gradient_parts: tl.tensor,
    windows: tl.tensor,
    depth: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    shift_z: tl.tensor,
    shift_y: tl.tensor,
    shift_x: tl.tensor,
    heads: tl.tensor,
    WINDOW: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    head, part = tl.program_id(0), tl.program_id(1)
    channels, feature, scale = heads * HEAD_SIZE, tl.arange(0, FEATURES)[None, :], HEAD_SIZE**-0.5
    pair, is_pair, pairs = _pair_offsets(WINDOW, TOKENS)
    bias = tl.load(biases + head * pairs + pair, is_pair, other=0.0)
    bias_gradient = tl.zeros((TOKENS, TOKENS), tl.float32)
    size, shift = (depth, height, width), (shift_z, shift_y, shift_x)
    for window in range(part, windows, tl.num_programs(1)):
        voxel, is_real, together = _find_tokens(window, size, shift, WINDOW, TOKENS)
        channel, exists = head * HEAD_SIZE + feature, is_real & (feature < HEAD_SIZE)
        query = voxel * 3 * channels + channel
        q = tl.load(qkv + query, exists, other=0.0)
        k = tl.load(qkv + query + channels, exists, other=0.0)
        v = tl.load(qkv + query + 2 * channels, exists, other=0.0)
        outer = tl.load(gradient + voxel * channels + channel, exists, other=0.0)
        weights = _attention_weights(q, k, bias, together, scale)
        of_weights = tl.dot(outer, tl.trans(v), input_precision="ieee")
        of_scores = weights * (of_weights - tl.sum(weights * of_weights, 1, keep_dims=True))
        bias_gradient += of_scores
        of_products = (of_scores * scale).to(q.dtype)
        of_q = tl.dot(of_products, k, input_precision="ieee")
        of_k = tl.dot(tl.trans(of_products), q, input_precision="ieee")
        of_v = tl.dot(tl.trans(weights.to(v.dtype)), outer, input_precision="ieee")
        tl.store(qkv_gradient + query, of_q, exists)
        tl.store(qkv_gradient + query + channels, of_k, exists)
        tl.store(qkv_gradient + query + 2 * channels, of_v, exists)
    tl.store(bias_gradient_parts + (part * heads + head) * pairs + pair, bias_gradient, is_pair)


def _window_count(qkv: Tensor, window: Sequence[int]) -> int:
    return len(qkv) * prod(triton.cdiv(size, edge) for size, edge in zip(qkv.shape[1:4], window, strict=True))


def _geometry(qkv: Tensor, bias: Tensor, window: Sequence[int], shift: Sequence[int]) -> tuple:
    heads = len(bias)
    head_size = qkv.shape[-1] // 3 // heads
    # Triton's matrix product takes powers of two from 16 on.
    tokens, features = (max(16, triton.next_power_of_2(n)) for n in (prod(window), head_size))
    return *qkv.shape[1:4], *shift, heads, tuple(window), head_size, tokens, features


def _empty_result(qkv: Tensor, *_: Any) -> Tensor:
    return qkv.new_empty(*qkv.shape[:-1], qkv.shape[-1] // 3)


@torch.library.custom_op("nnunet_ext::window_attention", mutates_args=())
def _attend(qkv: Tensor, bias: Tensor, window: Sequence[int], shift: Sequence[int]) -> Tensor:
    result, programs = _empty_result(qkv), _window_count(qkv, window) * len(bias)
    with torch.cuda.device_of(qkv):
        _forward[(programs,)](qkv, bias, result, *_geometry(qkv, bias, window, shift))
    return result


def _empty_gradients(qkv: Tensor, bias: Tensor, window: Sequence[int], *_: Any) -> tuple[Tensor, Tensor]:
    parts = min(_window_count(qkv, window), triton.cdiv(PROGRAMS, len(bias)))
    return torch.empty_like(qkv), bias.new_empty(parts, *bias.shape, dtype=torch.float32)


@torch.library.custom_op("nnunet_ext::window_attention_gradients", mutates_args=())
def _gradients(
    qkv: Tensor, bias: Tensor, window: Sequence[int], shift: Sequence[int], gradient: Tensor
) -> tuple[Tensor, Tensor]:
    of_qkv, parts = _empty_gradients(qkv, bias, window)
    sizes = _window_count(qkv, window), *_geometry(qkv, bias, window, shift)
    with torch.cuda.device_of(qkv):
        _backward[len(bias), len(parts)](qkv, bias, gradient, of_qkv, parts, *sizes)
    return of_qkv, parts


def _remember(ctx: Any, inputs: tuple, output: Tensor) -> None:
    qkv, bias, ctx.window, ctx.shift = inputs
    ctx.save_for_backward(qkv, bias)


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
    of_qkv, parts = _gradients(*ctx.saved_tensors, ctx.window, ctx.shift, gradient.contiguous())
    return of_qkv, parts.sum(0), None, None


_attend.register_fake(_empty_result)
_attend.register_autograd(_differentiate, setup_context=_remember)
_gradients.register_fake(_empty_gradients)


def attend_in_windows(qkv: Tensor, bias: Tensor, window: Sequence[int], shift: Sequence[int]) -> Tensor | None:
    if prod(window) > MAX_TOKENS or qkv.shape[-1] > 3 * len(bias) * MAX_HEAD_SIZE:
        return None
    return _attend(qkv.contiguous(), bias.contiguous(), window, shift)
