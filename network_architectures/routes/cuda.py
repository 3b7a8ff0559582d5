"""Forms of the operators that suit CUDA, and need nothing but torch."""

from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from ..layers.convolution import channels_first, channels_last, embed_blocks, expand_to_blocks
from ..layers.depthwise import depthwise_conv
from ..routing import route_for


@route_for(depthwise_conv, "cuda")
def depthwise_conv_channels_first(x: Tensor, weight: Tensor) -> Tensor:
    """In this layout torch has a kernel of its own, in place of cuDNN's grouped convolution."""
    convolved = F.conv3d(channels_first(x).contiguous(), weight, padding=1, groups=len(weight))
    return channels_last(convolved).contiguous()


@route_for(embed_blocks, "cuda")
def embed_blocks_as_product(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    i, j, k = weight.shape[2:]
    blocks = rearrange(x, "b (d i) (h j) (w k) c -> b d h w (i j k c)", i=i, j=j, k=k)
    return F.linear(blocks, channels_last(weight).flatten(1), bias)


@route_for(expand_to_blocks, "cuda")
def expand_to_blocks_as_product(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    i, j, k = weight.shape[2:]
    blocks = F.linear(x, channels_last(weight).flatten(1).t(), bias.repeat(i * j * k))
    return rearrange(blocks, "b d h w (i j k c) -> b (d i) (h j) (w k) c", i=i, j=j, k=k)
