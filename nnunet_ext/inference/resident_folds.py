"""The networks of a model's folds, kept on the device and run as one."""

import logging
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from time import perf_counter

import torch
from torch import Tensor

from ..core.compilation import Compilation
from ..core.device import autocast, compute_dtype, is_cuda, repays_compiling
from ..core.errors import InputError
from ..network_architectures import SCANeXt
from ..network_architectures.routes.kernel_choice import choose_kernels
from .channels_last import suit_to_cpu
from .late_head import take_heads
from .model import Model
from .tile_graphs import TileGraphs

# Trying the Triton kernels takes some seconds.
KERNELS_FROM_SECONDS = 30
LOGGER = logging.getLogger("nnunet_ext")
# Sees a fold's place and its output for a batch, which it must not keep.
Watcher = Callable[[int, Tensor], None]


class ResidentFolds:
    """The networks are moved to the device and changed in place, so the caller must not use them afterwards."""

    def __init__(
        self,
        model: Model,
        device: torch.device,
        log: Callable[[str], None] = LOGGER.warning,
        dtype: torch.dtype | None = None,
        needs_logits: bool = False,
    ) -> None:
        self.device, self.dtype = device, dtype or compute_dtype("nnunet", device)
        self.networks = [network.to(device) for network in model.networks.values()]
        # If there is one, the networks put out features for it.
        self.head = None if needs_logits else take_heads(self.networks)
        if device.type == "cpu":
            for network in self.networks:
                suit_to_cpu(network, self.dtype)
        self.seconds, self.passes = 0.0, 0
        # Set for the first case, and lowered only if memory runs out.
        self.batch_size = 0
        self._compilation, self.graphs = Compilation(log), TileGraphs(log)
        self._has_chosen_kernels = False
        self.expect(0)

    def expect(self, seconds: float) -> None:
        """Speeds up the passes if this much work is ahead on a GPU."""
        compiles = repays_compiling(self.device, seconds)
        has_kernels = is_cuda(self.device) and isinstance(self.networks[0], SCANeXt)
        if has_kernels and not self._has_chosen_kernels and (compiles or seconds > KERNELS_FROM_SECONDS):
            choose_kernels(self.device, self.dtype)
            self._has_chosen_kernels = True
            self.graphs.release(for_good=False)
        if compiles and not self._compilation.is_requested:
            self._compilation.start(self.networks)
            self.graphs.release(for_good=False)

    def _pass(self, fold: int, dtype: torch.dtype, tiles: Tensor) -> Tensor:
        with autocast(self.device, dtype):
            return self.networks[fold](tiles)

    def _finite_output(self, fold: int, tiles: Tensor) -> Tensor:
        def run(dtype: torch.dtype, compiled: bool, tiles: Tensor) -> Tensor:
            return self._compilation.run(partial(self._pass, fold, dtype, tiles), compiled)

        # A batch of an odd size would cost another compilation.
        usual = partial(run, self.dtype, len(tiles) == self.batch_size)
        output = self.graphs.run(fold, usual, tiles) if tiles.is_cuda else usual(tiles)
        if _is_finite(output):
            return output
        if self.dtype == torch.float16 and _is_finite(output := run(torch.float32, False, tiles)):
            return output
        raise InputError("the network's output is not finite, even in fp32. Its weights may have diverged")

    def _joined(self, folds: Iterable[int], tiles: Tensor, watcher: Watcher | None) -> Tensor:
        kept: list[Tensor] = []
        for fold in folds:
            output = self._finite_output(fold, tiles)
            if watcher:
                watcher(fold, output)
            if self.head:
                kept.append(output)
            elif kept:
                kept[0].add_(output)
            else:
                kept.append(output.float())
            # With many classes this is the largest tensor, and must not last into the next pass.
            del output
        return torch.cat(kept, 1) if len(kept) > 1 else kept[0]

    def _output(self, folds: range, tiles: Tensor, watcher: Watcher | None = None) -> Tensor | None:
        start = perf_counter()
        try:
            # Streams, graphs and Triton's kernels use the current device, not that of their tensors.
            with torch.cuda.device(self.device) if is_cuda(self.device) else nullcontext():
                output = self._joined(folds, tiles.to(self.device), watcher)
        except torch.OutOfMemoryError:
            if len(self.graphs):
                self.graphs.release(for_good=True)
            elif len(tiles) > 1:
                self.batch_size = len(tiles) // 2
            else:
                raise
            return None
        self.seconds += perf_counter() - start
        self.passes += len(folds) * len(tiles)
        return output

    def of_all_folds(self, tiles: Tensor, watcher: Watcher | None) -> Tensor | None:
        """Their summed logits, or the features for `head`. None if memory ran out: try again, at `batch_size`."""
        return self._output(range(len(self.networks)), tiles, watcher)

    def of_one_fold(self, index: int, tile: Tensor) -> Tensor:
        """For a batch of one."""
        while (output := self._output(range(index, index + 1), tile)) is None:
            pass
        return output


def _is_finite(output: Tensor) -> bool:
    # A sum in half precision could overflow where no value does.
    return all(bound.isfinite() for bound in (output.amin(), output.amax()))
