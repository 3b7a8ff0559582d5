"""Writes a page as one HTML file that needs nothing else, with its tables beside it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jinja2 import Environment, PackageLoader

from ...core.errors import InputError, some
from ...core.files import write_atomically
from ..tables import Table, shown
from .pictures import CasePicture

# Every page has had this, so it shows that a file is one of ours.
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


@dataclass(frozen=True)
class Section:
    heading: str = ""
    tables: Sequence[Table] = ()
    notes: Sequence[str] = ()
    # Each plot's title and its source.
    plots: Mapping[str, str] = field(default_factory=dict)
    cases: Sequence[CasePicture] = ()


@dataclass(frozen=True)
class Page:
    title: str
    verdict: str
    sections: Sequence[Section]


def write_page(page: Page, path: Path, tables: Mapping[str, Table], latex: Mapping[str, Table] | None = None) -> Path:
    """Both are by the name of their file, and each LaTeX file has a CSV twin. A table without rows gets no file."""
    foreign = [name for name, table in tables.items() if table.rows and not table.may_replace(path.with_name(name))]
    foreign += [
        own.name for own in map(path.with_name, latex or ()) if own.exists() and not own.with_suffix(".csv").exists()
    ]
    if path.exists() and POLICY.encode() not in path.read_bytes():
        foreign.append(path.name)
    if foreign:
        raise InputError(
            f"Writing into {path.parent} would replace {some(foreign)}, which this command did not write or which has "
            "gained columns since. Give another output folder."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        if table.rows:
            table.write_csv(path.with_name(name))
        elif table.may_replace(path.with_name(name)):
            path.with_name(name).unlink(missing_ok=True)
    for name, table in (latex or {}).items():
        table.write_latex(path.with_name(name))
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    environment.filters["shown"] = shown
    write_atomically(path, environment.get_template("page.html").render(page=page).encode())
    return path
