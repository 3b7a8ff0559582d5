"""Starts each job when it can run, and shows where all of them are."""

import time
from collections.abc import Mapping, Sequence
from typing import Protocol

from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from .fold_progress import FoldProgress
from .jobs import Job

DONE, WAITING, FAILED, SKIPPED = "done", "waiting", "failed", "skipped: its first stage failed"
# Without a terminal, a running fold gets a line when it has moved on, but not more or less often than this.
MIN_SECONDS_PER_LINE, MAX_SECONDS_PER_LINE = 10, 60


class Runner(Protocol):
    poll_seconds: float

    def start(self, job: Job, unfinished_first_stage: Sequence[Job]) -> bool:
        """False if it has to wait."""

    def active(self) -> dict[Job, str]:
        """The started jobs that have not ended, each with its state."""

    def leave(self) -> str:
        """Called on an interruption. Returns what to tell the user."""


def _progress(job: Job, state: str) -> str:
    return "" if state in (DONE, WAITING, SKIPPED) else str(FoldProgress.read(job.log))


def _row(job: Job, state: str, dice: float | None) -> tuple[str, ...]:
    return job.model.name, job.fold, state, _progress(job, state), "" if dice is None else f"{dice:.4f}"


class Lines:
    """What a log file or a pipe gets in place of the live table."""

    def __init__(self, states: Mapping[Job, str]) -> None:
        self._last = {job: (state, "", time.monotonic()) for job, state in states.items()}

    def update(self, job: Job, state: str) -> None:
        last_state, last_progress, printed_at = self._last[job]
        waited, is_running = time.monotonic() - printed_at, state not in (DONE, WAITING, FAILED, SKIPPED)
        if state == last_state and not (is_running and waited > MIN_SECONDS_PER_LINE):
            return
        progress = _progress(job, state)
        if state != last_state or progress != last_progress or (progress and waited > MAX_SECONDS_PER_LINE):
            print(f"{job.model.name} fold {job.fold}: {', '.join(filter(None, (state, progress)))}", flush=True)
            self._last[job] = state, progress, time.monotonic()


def _table(rows: Sequence[Sequence[str]]) -> Table:
    # Models may differ only in the ends of their names, which rich would cut off.
    table = Table(Column("Model", overflow="fold"), "Fold", "State", "At", "Dice", box=None)
    for row in rows:
        table.add_row(*map(Text, row))
    return table


def supervise(jobs: Sequence[Job], runner: Runner) -> dict[Job, str]:
    """Returns when none is left that can run. A job that fails stops no other."""
    states, dice, console = dict.fromkeys(jobs, WAITING), {}, Console()
    lines, drawn = Lines(states), None

    def is_done(job: Job) -> bool:
        if summary := job.summary():
            dice[job] = summary["foreground_mean"]["Dice"]
        return job in dice

    states.update({job: DONE for job in jobs if is_done(job)})
    with Live(console=console, auto_refresh=False) as live:
        while True:
            active = runner.active()
            for job, state in states.items():
                if state == WAITING:
                    earlier = [stage for stage in job.after if states[stage] != DONE]
                    if any(states[stage] in (FAILED, SKIPPED) for stage in earlier):
                        states[job] = SKIPPED
                    elif runner.start(job, earlier):
                        states[job] = "started"
                elif state not in (DONE, FAILED, SKIPPED):
                    states[job] = active.get(job) or (DONE if is_done(job) else FAILED)
                if not console.is_terminal:
                    lines.update(job, states[job])
            is_over = all(state in (DONE, FAILED, SKIPPED) for state in states.values())
            if console.is_terminal or is_over:
                rows = [_row(job, state, dice.get(job)) for job, state in states.items()]
                if rows != drawn:
                    live.update(_table(rows), refresh=True)
                    drawn = rows
            if is_over:
                return states
            time.sleep(runner.poll_seconds)
