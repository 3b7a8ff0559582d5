from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from ..core.errors import InputError
from ..store import folders
from .options import Dataset, GroupBy


def check(dataset: Dataset) -> None:
    """Report every problem of a raw dataset, with its fix."""
    folder = folders.root(folders.RAW) / folders.dataset_name(dataset)

    from ..data.check import check_dataset

    cases, problems = check_dataset(folder)
    errors = sum(problem.is_error for problem in problems)
    for problem in problems:
        print(problem)
    print(f"{folder.name}: {cases} cases checked, {errors} errors, {len(problems) - errors} notes.")
    raise Exit(1 if errors else 0)


def split(
    dataset: Dataset,
    groups: Annotated[
        Path | None, Option(metavar="FILE.csv", help="A table with the columns case and patient.")
    ] = None,
    group_by: GroupBy = None,
    published: Annotated[str | None, Option(metavar="acdc|synapse|msd_brats|covid20", help="A paper's split.")] = None,
    folds: Annotated[int, Option(min=2, max=100, help="Number of folds.")] = 5,
    seed: Annotated[int, Option(min=0, help="Decides between equally even splits.")] = 12345,
    test_share: Annotated[
        float | None, Option(min=0, max=0.5, metavar="SHARE", help="Hold this share out of every fold, such as 0.2.")
    ] = None,
    test_dir: Annotated[Path | None, Option(metavar="DIR", help="Copy the held-out cases here.")] = None,
) -> None:
    """Write splits_final.json with each patient on one side."""
    from ..data.patients import dataset_table

    dataset = folders.dataset_name(dataset)
    if groups is None and group_by is None and published is None:
        groups = dataset_table(dataset)
    if sum(source is not None for source in (groups, group_by, published)) != 1:
        raise InputError("Give one of --groups, --group-by and --published. For one case per patient: --group-by '.+'")
    if test_share and published:
        raise InputError("A published split has its own test set, so it takes no --test-share.")
    if test_dir and any(test_dir.glob("*")):
        raise InputError("--test-dir takes a new or empty folder.")

    from ..data.folds import save_split
    from ..data.split import Splitter

    splitter = Splitter(dataset, folds, seed, 0 if published else test_share)
    if groups is not None:
        result = splitter.by_table(groups)
    else:
        result = splitter.by_pattern(group_by) if group_by is not None else splitter.as_published(str(published))
    if test_dir and not (result.held_out or published):
        raise InputError("No case is held out for --test-dir; give --test-share.")
    print(f"Wrote {save_split(dataset, result)}")
    for number, fold in enumerate(result.folds):
        patients = {result.patients[case] for case in fold["val"]}
        print(f"fold {number}: {len(fold['train'])} training, {len(fold['val'])} validation ({len(patients)} patients)")
    if result.held_out:
        print(f"{len(result.held_out)} cases are held out of every fold.")
    for note in result.notes:
        print(note)
    if test_dir:
        splitter.copy_test_set(result, test_dir)
        print(f"Copied {len(result.held_out)} held-out cases to {test_dir}")
    elif result.held_out:
        print("To get their files, run this again with --test-dir DIR.")


def convert(
    source: Annotated[str, Argument(metavar="synapse|covid20")],
    download: Annotated[Path, Option("-i", metavar="DIR", help="The unpacked download.")],
    dataset_id: Annotated[int, Option("-d", metavar="ID", min=0, max=999, help="A free dataset ID.")],
) -> None:
    """Turn the Synapse or Covid20 download into a raw dataset."""
    from ..data.convert import convert

    folder, cases = convert(source, download, dataset_id)
    print(f"Wrote {cases} cases to {folder}\nNext: nnunet-ext check -d {dataset_id}")
