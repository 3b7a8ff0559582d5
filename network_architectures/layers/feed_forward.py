from torch import nn

from .convolution import Linear


class FeedForward(nn.Sequential):
    """Widens the channels by `ratio`, applies GELU and narrows them again."""

    def __init__(self, channels: int, ratio: int) -> None:
        super().__init__(Linear(channels, ratio * channels), nn.GELU(), Linear(ratio * channels, channels))
