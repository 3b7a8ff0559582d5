"""docs/trust.md has the order of the commands."""

from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import typer

from nnunet_ext.core.files import read_json
from nnunet_ext.evaluation.review.training_labels import review_labels
from nnunet_ext.store import folders

from ..report import at_least, default_device, hardware, print_header, print_row
from . import agreement as agreements
from . import faults
from .pages import pages as time_pages

app = typer.Typer(add_completion=False, callback=lambda: print(hardware(default_device())))
app.command()(agreements.cost)


@app.command()
def plant(dataset: str, copy: str, seed: int = 0) -> None:
    """Copies a raw dataset under a new name, with faults in its labels."""
    faults.plant(folders.root(folders.RAW) / folders.dataset_name(dataset), folders.root(folders.RAW) / copy, seed)


@app.command()
def labels(dataset: str) -> None:
    """How many planted faults `review` ranks first, once that copy is cross-validated."""
    dataset = folders.dataset_name(dataset)
    planted = read_json(folders.root(folders.RAW) / dataset / faults.PLANTED)
    rows = review_labels(dataset, (), pictured=1).ranking.rows
    first = {case: cause for case, _, cause, *_ in rows[: int(0.15 * len(rows))]}
    found, named = Counter(), Counter()
    for case in planted.keys() & first.keys():
        found[planted[case]] += 1
        named[planted[case]] += first[case] == planted[case].replace("_", " ")
    print_header(f"{dataset}: {len(rows)} cases", ["Fault", "Planted", "In the first 15%", "With the right cause"])
    for fault, count in Counter(planted.values()).items():
        print_row(fault, count, found[fault], named[fault])
    print_row("Share", "", at_least(found.total() / len(planted), 0.85), f"{named.total() / len(planted):.2f}")


@app.command()
def agreement(model: Path, test_set: Path) -> None:
    """`test_set` is what `split --test-dir` wrote."""
    with TemporaryDirectory() as scratch:
        agreements.correlation(model, test_set, Path(scratch))


@app.command()
def pages(model: Path) -> None:
    with TemporaryDirectory() as scratch:
        time_pages(model, Path(scratch))


@app.command()
def lesions(references: Path, predictions: Path) -> None:
    """Needs `pip install panoptica`."""
    from .lesions import lesions as check

    check(references, predictions)


if __name__ == "__main__":
    app()
