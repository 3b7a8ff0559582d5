import sys

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


def progress_bar(unit: str, enabled: bool) -> Progress:
    """Work done and time left, below the log lines. Batch jobs, which have no terminal, get the lines alone."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn(f"{unit},"),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=Console(soft_wrap=True),
        disable=not (enabled and sys.stdout.isatty()),
        refresh_per_second=1,
        speed_estimate_period=600,
        transient=True,
    )
