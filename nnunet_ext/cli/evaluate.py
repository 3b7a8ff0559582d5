from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..core.errors import InputError
from ..core.files import read_json
from ..evaluation.defaults import MIN_LESION_MM3, NSD_TOLERANCE_MM
from ..store import folders
from .options import Dataset, GroupBy, Images, Models

Tolerance = Annotated[float, Option("--nsd-tolerance", metavar="MM", help="How far off a surface may be.")]
MinLesion = Annotated[float, Option("--min-lesion-size", metavar="MM3", help="Smaller parts count as no lesion.")]
Groups = Annotated[Path | None, Option(metavar="FILE.csv", help="A table with the column case, and patient or site.")]


def evaluate(
    references: Annotated[Path, Argument(metavar="GT_DIR")],
    predictions: Annotated[list[Path], Argument(metavar="PRED_DIR...")],
    output: Annotated[Path, Option("-o", metavar="FOLDER", help="Gets report.html, metrics.csv and other tables.")],
    description: Annotated[
        Path | None, Option("-djfile", metavar="FILE", help="Default: the dataset.json in the first PRED_DIR.")
    ] = None,
    groups: Groups = None,
    group_by: GroupBy = None,
    images: Images = None,
    tolerance: Tolerance = NSD_TOLERANCE_MM,
    min_lesion: MinLesion = MIN_LESION_MM3,
) -> None:
    """Score predictions of a test set, and write a report. Further folders are tested against the first."""
    if not description and predictions[0].is_dir() and not (predictions[0] / "dataset.json").exists():
        raise InputError(f"{predictions[0]} has no dataset.json; name the dataset's with -djfile.")
    dataset_json = read_json(description or predictions[0] / "dataset.json")

    from ..evaluation.folder_comparison import compare_folders
    from ..evaluation.folder_scores import Scorer
    from ..evaluation.study_report import StudyReport

    scorer = Scorer(dataset_json, tolerance, min_lesion)
    comparison = compare_folders(references, predictions, scorer, groups, group_by, images)
    report = StudyReport.of(comparison)
    page = report.write_test_set(output)
    report.print()
    print(*comparison.notes, f"Report: {page}", comparison.verdict, sep="\n")


def compare(
    dataset: Dataset,
    output: Annotated[Path | None, Option("-o", metavar="FOLDER", help="Default: comparison, in the results.")] = None,
    models: Models = None,
    baseline: Annotated[str | None, Option(metavar="MODEL", help="Default: stock nnU-Net, if it is there.")] = None,
    groups: Groups = None,
    tolerance: Tolerance = NSD_TOLERANCE_MM,
    min_lesion: MinLesion = MIN_LESION_MM3,
) -> None:
    """Compare the cross-validation of a dataset's trained models, and write a report."""
    dataset = folders.dataset_name(dataset)

    from ..evaluation.cross_validations import compare_models
    from ..evaluation.study_report import StudyReport

    names = [Path(model).name for model in models or ()]
    comparison = compare_models(dataset, names, baseline and Path(baseline).name, tolerance, min_lesion, groups)
    report = StudyReport.of(comparison)
    page = report.write_cross_validation(output or folders.root(folders.RESULTS) / dataset / "comparison")
    report.print()
    print(*comparison.notes, f"Report: {page}", comparison.verdict, sep="\n")
