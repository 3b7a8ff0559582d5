import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..core.errors import InputError, some


def import_table(
    source: Annotated[Path, Argument(metavar="TABLE.csv|DICOM_FOLDER")],
    dataset_id: Annotated[int | None, Option("-d", metavar="ID", min=0, max=999, help="A free dataset ID.")] = None,
    name: Annotated[str | None, Option("--name", metavar="NAME", help="The dataset's name.")] = None,
    structures: Annotated[
        list[str] | None, Option("--structure", metavar="NAME=REGEX", help="What a structure is called in the files.")
    ] = None,
    draft: Annotated[Path, Option("-o", metavar="FILE.csv", help="Where a folder's draft table goes.")] = Path(
        "draft.csv"
    ),
) -> None:
    """Write a raw dataset from a table of scans, or a draft of that table from a folder of DICOM files."""
    if source.is_dir():
        from ..data.importing.draft import write_draft

        print(*write_draft(source, draft), sep="\n")
        print("Delete the columns that you do not need.")
        print(f"Next: nnunet-ext import {draft} -d {dataset_id or 'ID'} --name {name or 'NAME'}")
        return
    if dataset_id is None:
        raise InputError("Give the dataset an ID with -d, and a --name.")

    from ..core.progress_bar import progress_bar
    from ..data.importing.dataset import Importer, dataset_folder, parse_patterns
    from ..scans.case_table import read_case_table

    table = read_case_table(source)
    importer = Importer(table, dataset_folder(dataset_id, name), parse_patterns(structures or (), table))
    if table.other_columns:
        print(f"Passing over the columns {some(table.other_columns)}.")
    with progress_bar("cases", True) as bar:
        task = bar.add_task("Importing", total=len(table.rows))

        def report(case: str, problem: str | None) -> None:
            bar.update(task, advance=1)
            # Threads report, so each line is written at once.
            if problem:
                sys.stderr.write(f"{case} failed: {problem}.\n")
            elif bar.disable:
                print(f"done with {case}\n", end="", flush=True)

        outcome = importer.run(report)
    if outcome.cases:
        print(
            *outcome.notes,
            f"{outcome.folder} has {outcome.cases} cases, {outcome.written} of them new or changed.",
            sep="\n",
        )
    if outcome.failures:
        raise InputError(f"Not imported: {some(sorted(outcome.failures), 20)}. Correct them, and run this again.")
    print(f"Next: nnunet-ext check -d {dataset_id}")
