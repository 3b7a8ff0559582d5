import math

import torch
from torch import nn


@torch.no_grad()
def start_from_background(network: nn.Module, regions: bool, foreground_odds: float) -> None:
    """Sets the heads' biases so that an untrained network calls nearly everything background.

    Adam moves a bias by about the learning rate per step, so finding this prior would take thousands of steps.
    """
    for name, bias in network.named_parameters():
        if ".seg_layers." in name and name.endswith(".bias"):
            bias.zero_()
            foreground = bias if regions else bias[1:]
            foreground.fill_(math.log(foreground_odds / max(1, len(foreground))))
