from pathlib import Path
from typing import Annotated

from typer import Option

from ..core.errors import InputError
from ..store import folders
from .options import Images, Models

PICTURED, MAX_PICTURED = 50, 1000


def review(
    output: Annotated[Path, Option("-o", metavar="FOLDER", help="Gets review.csv and review.html.")],
    dataset: Annotated[str | None, Option("-d", metavar="DATASET", help="Rank its training labels.")] = None,
    predictions: Annotated[
        Path | None, Option("-i", metavar="PREDICTIONS", help="Rank what `nnunet-ext predict` wrote there.")
    ] = None,
    models: Models = None,
    images: Images = None,
    top: Annotated[int, Option(min=1, max=MAX_PICTURED, help="How many cases get pictures.")] = PICTURED,
) -> None:
    """Rank the training labels that look wrong, or the predictions that need a person's eye."""
    if (dataset is None) == (predictions is None):
        raise InputError("Give -d DATASET for its training labels, or -i PREDICTIONS for new scans.")
    if (models and predictions) or (images and dataset):
        raise InputError("-m goes with -d, and --images with -i.")
    if predictions:
        from ..evaluation.review.new_scans import review_predictions

        found = review_predictions(predictions, images, top)
    else:
        dataset = folders.dataset_name(str(dataset))

        from ..evaluation.review.training_labels import review_labels

        found = review_labels(dataset, [Path(model).name for model in models or ()], top)
    page = found.write(output)
    found.print()
    print(*found.notes, found.verdict, f"Pictures: {page}", sep="\n")
