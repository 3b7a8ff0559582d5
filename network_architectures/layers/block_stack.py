from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class InSequence(nn.Module):
    """Runs the modules that it is given. Compiling it compiles them as one."""

    def forward(self, x: Tensor, *modules: nn.Module) -> Tensor:
        for module in modules:
            x = module(x)
        return x


class BlockStack(nn.ModuleList):
    """Modules in sequence, of which each `block_length` make one block.

    With `recompute`, each block is run again in the backward pass instead of being stored.
    """

    run_block: InSequence

    def __init__(self, modules: Iterable[nn.Module], recompute: bool, block_length: int = 1) -> None:
        super().__init__(modules)
        self.recompute, self.block_length = recompute, block_length
        # Plain assignment would make it a member of the list.
        object.__setattr__(self, "run_block", InSequence())

    def forward(self, x: Tensor) -> Tensor:
        members = list(self)
        for start in range(0, len(members), self.block_length):
            block = members[start : start + self.block_length]
            if self.recompute and torch.is_grad_enabled():
                x = checkpoint(self.run_block, x, *block, use_reentrant=False)
            else:
                x = self.run_block(x, *block)
        return x
