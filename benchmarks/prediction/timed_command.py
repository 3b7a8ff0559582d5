"""Runs a prediction command, and measures its time and its memory."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

SAMPLE_SECONDS = 0.05


@dataclass(frozen=True)
class Usage:
    seconds: float
    # Of all the command's processes together, with the libraries that they share counted once.
    peak_gb: float
    output: str


def run_timed(command: list[object], environment: dict[str, str]) -> Usage:
    import psutil

    line = [Path(sys.executable).with_name(str(command[0])), *map(str, command[1:])]
    peak = 0
    with TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = psutil.Popen(line, env=os.environ | environment, stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.Error):
                sizes = [member.memory_info() for member in (process, *process.children(recursive=True))]
                peak = max(peak, sum(size.rss - size.shared for size in sizes) + max(size.shared for size in sizes))
            time.sleep(SAMPLE_SECONDS)
        seconds = time.perf_counter() - start
        output.seek(0)
        text = output.read()
    if process.returncode:
        raise RuntimeError(f"{command} failed:\n{text[-3000:]}")
    return Usage(seconds, peak / 1e9, text)
