"""Replays a GPU's short passes as CUDA graphs, each once it has agreed with an ordinary pass and been faster."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from time import perf_counter

from torch import Tensor

from ..core.device import wait_for
from ..core.graph import Graph, GraphRefused, Outputs, checked_graph, on_capture_stream

# The check costs about ten passes.
PASSES_BEFORE_GRAPH = 30
# A longer pass is bound by the card, and not by launching its kernels.
SHORT_SECONDS = 0.1


class TileGraphs:
    def __init__(self, log: Callable[[str], None]) -> None:
        self._log = log
        self._graphs: dict[Hashable, Graph] = {}
        self._short_passes = Counter[Hashable]()
        self._is_refused = False

    def __len__(self) -> int:
        return len(self._graphs)

    def release(self, for_good: bool) -> None:
        self._graphs.clear()
        self._short_passes.clear()
        self._is_refused |= for_good

    def _try_graph(self, key: Hashable, run: Callable[[Tensor], Tensor], tiles: Tensor) -> None:
        def work(inputs: Sequence[Tensor]) -> Outputs:
            return {"logits": run(inputs[0])}

        try:
            with on_capture_stream():
                # Libraries set themselves up for each stream, and may wait while they do.
                run(tiles)
                checked = checked_graph(work, work, [tiles], {}, next(iter(self._graphs.values()), None))
        except GraphRefused as refusal:
            self._is_refused = True
            self._log(f"Tiles run without a CUDA graph, as {refusal}.")
        else:
            if checked:
                self._graphs[key] = checked[0]

    def run(self, name: Hashable, run: Callable[[Tensor], Tensor], tiles: Tensor) -> Tensor:
        """Calls with one `name` must do the same work."""
        key = name, tiles.shape
        if key not in self._graphs and not self._is_refused and self._short_passes[key] >= PASSES_BEFORE_GRAPH:
            self._try_graph(key, run, tiles)
        if graph := self._graphs.get(key):
            return graph([tiles])["logits"]
        start = perf_counter()
        output = run(tiles)
        wait_for(tiles.device)
        self._short_passes[key] += perf_counter() - start < SHORT_SECONDS
        return output
