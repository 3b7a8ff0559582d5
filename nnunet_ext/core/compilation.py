"""`torch.compile` for training and prediction, such that a machine which cannot compile still does the work."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

# A block is compiled for each of its sizes, in training and in validation. torch would give up at eight.
RECOMPILE_LIMIT = 64
INDUCTOR_OPTIONS: dict = {
    # A result that several kernels use is computed in each of them. By default it soon becomes a volume in fp32.
    "realize_reads_threshold": 16,
    "realize_acc_reads_threshold": 32,
    "realize_opcount_threshold": 100,
}


def has_regions(network: nn.Module) -> bool:
    """Our networks name their repeated blocks, which are then compiled once for each size. Others go whole."""
    return inspect.ismethod(getattr(network, "regions", None))


def regions_of(network: Any) -> list[nn.Module]:
    return network.regions() if has_regions(network) else [network]


class Compilation:
    """Modules that were compiled together, and that all run uncompiled once the compiler has failed."""

    def __init__(self, log: Callable[[str], None]) -> None:
        self._log = log
        self._regions: list[nn.Module] = []
        self.has_failed = self.joins_kernels = False

    @property
    def is_requested(self) -> bool:
        return bool(self._regions)

    def start(self, modules: Iterable[nn.Module], joins_kernels: bool = False) -> None:
        """In place: the weights keep their names, and a copy of a module is not compiled.

        `joins_kernels` has Inductor launch small independent kernels as one, such as the sums that give the biases'
        gradients. torch calls that experimental, so the caller must check the results.
        """
        self._regions = [region for module in modules for region in regions_of(module)]
        self._compile(joins_kernels)

    def stop_joining_kernels(self) -> None:
        self._compile(joins_kernels=False)

    def _compile(self, joins_kernels: bool) -> None:
        self.joins_kernels = joins_kernels
        try:
            for region in self._regions:
                region.compile(dynamic=False, options={**INDUCTOR_OPTIONS, "combo_kernels": joins_kernels})
        except RuntimeError as error:  # As on a version of Python that torch cannot compile yet.
            self.give_up(error)

    def give_up(self, error: Exception) -> None:
        if not self.has_failed:
            error = getattr(error, "inner_exception", error)
            cause = str(error).strip().partition("\n")[0]
            self._log(f"Compilation failed, so the work goes on uncompiled. {type(error).__name__}: {cause}")
        self.has_failed = True

    def run[Result](self, work: Callable[[], Result], compiled: bool = True) -> Result:
        """`work` calls the modules. It is repeated if it fails while compiled, so it must be safe to repeat."""
        if not self.is_requested:
            return work()
        failure = None
        if compiled and not self.has_failed:
            try:
                with torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT):
                    return work()
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                # Without its traceback, which holds the failed pass's tensors.
                failure = error.with_traceback(None)
        # An error that is not the compiler's is raised again here, in plain words.
        with torch.compiler.set_stance("force_eager"):
            result = work()
        if failure:
            self.give_up(failure)
        return result
