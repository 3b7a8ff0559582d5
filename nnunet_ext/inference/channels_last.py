"""Lets nnU-Net's own 3D networks use the channels-last kernels that SCANeXt and 3DTU use."""

from typing import Any

import torch
from dynamic_network_architectures.building_blocks.simple_conv_blocks import ConvDropoutNormReLU
from dynamic_network_architectures.building_blocks.unet_decoder import UNetDecoder
from torch import Tensor, nn

from ..network_architectures.layers.convolution import channels_first, copy_channels_last, store_channels_last
from ..network_architectures.layers.norm import InstanceNorm, normalise_and_activate
from .low_memory_decoder import LowMemoryDecoder
from .model import is_stock_unet


class _ConvNormActivation(nn.Sequential):
    """torch's own instance norm would transpose a channels-last input, and return it channels-first."""

    def forward(self, x: Tensor) -> Tensor:
        conv, norm, activation = self
        return normalise_and_activate(conv(x), norm, activation)


def _replace_norm(block: Any) -> None:
    norm = getattr(block, "norm", None)
    if type(norm) is not nn.InstanceNorm3d or not norm.affine or norm.track_running_stats:
        return
    # Dropout, or an activation before the norm, would be in between.
    if list(block.all_modules)[:2] != [block.conv, norm]:
        return
    block.norm = InstanceNorm(norm.num_features, norm.eps, affine=True)
    block.norm.weight = norm.weight
    block.norm.bias = norm.bias
    block.all_modules = _ConvNormActivation(block.conv, block.norm, getattr(block, "nonlin", nn.Identity()))


def use_channels_last(network: nn.Module) -> None:
    """Convert a 3D U-Net or ResEnc in place. Its parameters and their names stay. Other networks are not changed."""
    if not is_stock_unet(network):
        return
    for module in list(network.modules()):
        if isinstance(module, nn.Conv3d | nn.ConvTranspose3d):
            store_channels_last(module)
        elif type(module) is ConvDropoutNormReLU:
            _replace_norm(module)


class _Convolution(nn.Module):
    """Left to itself, torch gives a lone small tile in fp32 to a plain kernel that is far slower than oneDNN's."""

    def __init__(self, convolution: nn.Conv3d) -> None:
        super().__init__()
        self.convolution = convolution

    def forward(self, x: Tensor) -> Tensor:
        conv: Any = self.convolution
        is_plain = conv.padding_mode == "zeros" and not torch.is_autocast_enabled("cpu")
        if len(x) == 1 and is_plain and torch.backends.mkldnn.is_available():
            return torch.mkldnn_convolution(
                x, conv.weight, conv.bias, conv.padding, conv.stride, conv.dilation, conv.groups
            )
        return conv(x)


def _convert_input(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return channels_first(copy_channels_last(inputs[0]))


def _use_onednn_convolutions(network: nn.Module) -> None:
    for module in list(network.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.Conv3d) and max(child.kernel_size) > 1:
                setattr(module, name, _Convolution(child))
    network.register_forward_pre_hook(_convert_input)


def suit_to_cpu(network: Any, dtype: torch.dtype) -> None:
    """In place. The network computes the same function, but its weights no longer have their stored names."""
    # Other networks may rely on a layout.
    if not is_stock_unet(network):
        return
    if any(isinstance(module, nn.Conv3d) for module in network.modules()):
        if type(network.decoder) is UNetDecoder and not network.decoder.deep_supervision:
            network.decoder = LowMemoryDecoder(network.decoder)
        use_channels_last(network)
        _use_onednn_convolutions(network)
    for module in network.modules():
        # Autocast would convert these in every pass.
        if isinstance(module, nn.modules.conv._ConvNd):
            module.to(dtype)
