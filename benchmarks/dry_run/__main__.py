"""python -m benchmarks.dry_run [--values] COMMAND|SCRIPT|-m MODULE [ARGUMENT ...]

Runs a Python program as if the machine had two GPUs. All of torch's host code is real: dispatch, autocast, the
allocator, graph capture, Inductor, Triton and ptxas. Kernels do nothing, unless --values has the CPU compute each eager
operator. With --values nothing can be compiled.
"""

import os
import runpy
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from . import driver


def _run_here(arguments: list[str]) -> None:
    from .values import with_values

    wants_values = arguments[0] == "--values"
    sys.argv = arguments[wants_values:]
    with with_values() if wants_values else nullcontext():
        if sys.argv[0] == "-m":
            del sys.argv[0]
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            command = shutil.which(sys.argv[0], path=Path(sys.executable).parent)
            runpy.run_path(command or sys.argv[0], run_name="__main__")


def main() -> None:
    arguments = sys.argv[1:]
    if not arguments or arguments[0] in ("-h", "--help"):
        sys.exit(__doc__)
    if driver.is_active():
        _run_here(arguments)
        return
    if missing := driver.missing_requirement():
        sys.exit(f"The dry run needs {missing}.")
    with TemporaryDirectory() as folder:
        environment = {**os.environ, **driver.environment(Path(folder))}
        if arguments[0] == "--values":
            environment["nnUNet_compile"] = "false"
        sys.exit(subprocess.run([sys.executable, "-m", __package__, *arguments], env=environment).returncode)


if __name__ == "__main__":
    main()
