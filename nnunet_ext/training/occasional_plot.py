from time import monotonic

from nnunetv2.training.logging.nnunet_logger import LocalLogger

PLOT_INTERVAL_SECONDS = 300


class OccasionalPlotLogger(LocalLogger):
    """nnU-Net's plot takes about a second to draw, which is too much to spend on every short epoch."""

    def __init__(self) -> None:
        super().__init__()
        self._last_plot = monotonic()

    def plot_progress_png(self, output_folder: str, now: bool = False) -> None:
        if now or monotonic() - self._last_plot > PLOT_INTERVAL_SECONDS:
            super().plot_progress_png(output_folder)
            self._last_plot = monotonic()
