"""The papers' equations, written plainly and apart from the product. They share only its weights.

Tensors are one sample in float64, laid out (depth, height, width, channels).
"""

import math
from itertools import product

import torch


def linear(layer, x):
    return x @ layer.weight.T + layer.bias


def standardise(layer, x, axes):
    centred = x - x.mean(axes, keepdim=True)
    return centred / ((centred**2).mean(axes, keepdim=True) + 1e-5).sqrt() * layer.weight + layer.bias


def layer_norm(layer, x):
    return standardise(layer, x, -1)


def gelu(x):
    return x * (1 + torch.erf(x / math.sqrt(2))) / 2


def softmax(x):
    return x.exp() / x.exp().sum(-1, keepdim=True)


def mlp(layers, x):
    return linear(layers[2], gelu(linear(layers[0], x)))


def neighbours(x, kernel_size):
    """Each tap's position in the kernel, and the zero-padded volume as that tap sees it."""
    (d, h, w), (i, j, k) = x.shape[:3], (size // 2 for size in kernel_size)
    padded = torch.nn.functional.pad(x, (0, 0, k, k, j, j, i, i))
    for a, b, c in product(*map(range, kernel_size)):
        yield (a, b, c), padded[a : a + d, b : b + h, c : c + w]


def depthwise(kernels, x):
    return sum(view * kernels[:, a, b, c] for (a, b, c), view in neighbours(x, kernels.shape[1:]))


def dense(layer, x):
    taps = neighbours(x, layer.weight.shape[2:])
    return sum(view @ layer.weight[:, :, a, b, c].T for (a, b, c), view in taps) + layer.bias


def positions(x):
    return torch.tensor(list(product(*map(range, x.shape[:3]))))


def window_attention(layer, x, window, shifted):
    """Equations 2 and 3, as attention among all tokens that keeps only the pairs in one window."""
    where, channels, size = positions(x), x.shape[-1], torch.tensor(window)
    shift = torch.tensor([w // 2 if shifted and n > w else 0 for w, n in zip(window, x.shape, strict=False)])
    cell = (where - shift).div(size, rounding_mode="floor")
    together = (cell[:, None] == cell).all(-1)
    offset = (where[:, None] - where + size - 1) * together[..., None]
    table = layer.bias_table.view(-1, *(2 * w - 1 for w in window))
    q, k, v = linear(layer.qkv, x.reshape(-1, channels)).split(channels, -1)
    heads = []
    for head, part in enumerate(torch.arange(channels).chunk(len(table))):
        scores = q[:, part] @ k[:, part].T / math.sqrt(len(part)) + table[head][offset.unbind(-1)]
        heads.append(softmax(scores.masked_fill(~together, -math.inf)) @ v[:, part])
    return linear(layer.projection, torch.cat(heads, -1)).view(x.shape)


def spatial_attention(blocks, z, window):
    """Equation 1."""
    for block, shifted in zip(blocks, (False, True), strict=True):
        z_hat = window_attention(block.attention, layer_norm(block.attention_norm, z), window, shifted) + z
        z = mlp(block.mlp, layer_norm(block.mlp_norm, z_hat)) + z_hat
    return z


def mdta(layer, f):
    """Equation 4."""
    y = layer_norm(layer.norm, f)
    q, k, v = (
        depthwise(b[1].weight[:, 0], linear(b[0], y)).flatten(0, 2) for b in (layer.query, layer.key, layer.value)
    )
    q, k, heads = q / q.norm(dim=0), k / k.norm(dim=0), []
    for head, part in enumerate(torch.arange(f.shape[-1]).chunk(len(layer.inverse_alpha))):
        alpha = 1 / layer.inverse_alpha[head]
        heads.append(v[:, part] @ softmax(q[:, part].T @ k[:, part] / alpha).T)
    return linear(layer.projection, torch.cat(heads, -1)).view(f.shape) + f


def gated(layer, f, convolve):
    """Equation 5."""
    gate, value = (convolve(b[1], linear(b[0], layer_norm(layer.norm, f))) for b in (layer.gate, layer.value))
    return linear(layer.projection, gelu(gate) * value) + f


def dual_attention(block, x, window):
    """Equation 6, without dropout."""
    f = gated(block.channel[1], mdta(block.channel[0], x), lambda conv, y: depthwise(conv.weight[:, 0], y))
    return layer_norm(block.norm, spatial_attention(block.spatial, x, window) + gated(block.channel[2], f, dense))


def depthwise_module(block, x):
    """Section 3.3, with kernels of their full size."""
    y = dense(block.conv, x)
    for layer, norm, flat_axis in ((block.in_plane, block.in_plane_norm, 1), (block.across, block.across_norm, 3)):
        groups = y.split([len(kernels) for kernels in layer.kernels], -1)
        y = torch.cat([depthwise(k.unsqueeze(flat_axis), g) for k, g in zip(layer.kernels, groups, strict=True)], -1)
        y = standardise(norm, y, (0, 1, 2)).clamp_min(0)
    return x + mlp(block.bottleneck, y)


def planar_attention(layer, x):
    """3DTU's equation 2."""
    where, heads = positions(x), []
    for axis in range(3):
        q, k, v = (part.chunk(5, -1) for part in linear(layer.qkv[axis], x.flatten(0, 2)).chunk(3, -1))
        apart = where[:, None, axis] != where[:, axis]
        for i in range(5):
            heads.append(softmax((q[i] @ k[i].T / math.sqrt(q[i].shape[1])).masked_fill(apart, -math.inf)) @ v[i])
    return linear(layer.projection, torch.cat(heads, -1)).view(x.shape)


def cell(block, x):
    """3DTU's equation 1."""
    first = planar_attention(block.attention, layer_norm(block.attention_norm, x)) + x
    return first + mlp(block.feed_forward, layer_norm(block.feed_forward_norm, first))


def masked_loss(probabilities, truth, counted, alpha, dice_classes, batch_dice):
    """3DTU's equation 3, on (B, K, D, H, W) probabilities and one-hot truth, and (B, D, H, W) counted voxels."""
    samples = [(p[:, keep], y[:, keep]) for p, y, keep in zip(probabilities, truth, counted, strict=True)]
    p, y = (torch.cat(parts, 1) for parts in zip(*samples, strict=True))
    bce = -(y * p.log() + (1 - y) * (1 - p).log()).mean()
    dice = [
        1 - (2 * (p[k] * y[k]).sum() + 1e-5) / (p[k].sum() + y[k].sum() + 1e-5)
        for p, y in ([(p, y)] if batch_dice else samples)
        for k in dice_classes
    ]
    return alpha * sum(dice) / len(dice) + (1 - alpha) * bce
