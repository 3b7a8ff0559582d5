import sys
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from .options import Device


def demo(
    output: Annotated[Path, Option("-o", metavar="DIR", help="Where everything goes.")] = Path("nnunet_ext_demo"),
    device: Device = None,
) -> None:
    """Train and ensemble both networks on synthetic scans, in a few minutes."""
    from ..core.device import choose_device
    from ..demo.run import run_demo

    run_demo(output, choose_device(device), partial(print, file=sys.stdout, flush=True))
