from pathlib import Path
from typing import Annotated, Any

from typer import Option
from typer.core import TyperCommand

Dataset = Annotated[str, Option("-d", metavar="DATASET", help="Dataset ID or name.")]
Plans = Annotated[str, Option("-p", metavar="PLANS")]
Minutes = Annotated[float | None, Option(metavar="M", help="A fold's time. Sizes, steps and recipe follow from it.")]
Models = Annotated[list[str] | None, Option("-m", metavar="MODEL...", help="TRAINER[__PLANS[__CONFIG]]. Default: all.")]
GroupBy = Annotated[str | None, Option(metavar="REGEX", help="Finds the patient in a case's name.")]
Images = Annotated[Path | None, Option(metavar="SCANS", help="For the pictures, if the scans are not found.")]
Device = Annotated[str | None, Option("-device", metavar="cuda|cpu", help="Default: CUDA if it is there, else CPU.")]


class ListsCommand(TyperCommand):
    """Lets a repeatable option take several values at once, as in nnU-Net's `-f 0 1 2`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        repeatable = {name for option in self.params if getattr(option, "multiple", False) for name in option.opts}
        spread: list[str] = []
        for word in args:
            if len(spread) > 1 and spread[-2] in repeatable and not word.startswith("-"):
                spread.append(spread[-2])
            spread.append(word)
        return super().parse_args(ctx, spread)
