"""`review -i`: predictions, by how much they need a person's eye."""

from pathlib import Path

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from ...core.errors import InputError, some
from ...core.files import read_json
from ...core.threads import map_in_threads
from ...inference.output_folder import Predicted, read_predictions
from ...scans.cases import find_label_files
from ...scans.landmarks import busiest_voxel
from ..case_scans import predicted_scans
from ..folder_scores import Scorer
from ..report.pictures import CasePicture, Painter
from ..tables import Table
from .listing import Review

COLUMNS = ("case", "agreement", "reasons")
MAX_REMARKS = 6


def review_predictions(folder: Path, images: Path | None, pictured: int) -> Review:
    if not folder.is_dir():
        raise InputError(f"The folder {folder} does not exist.")
    if not (ranked := read_predictions(folder)):
        raise InputError(f"{folder} has no predictions with a trust score. Give the -o folder of `nnunet-ext predict`.")
    scorer = Scorer(read_json(folder / "dataset.json"))
    reader = PlansManager(read_json(folder / "plans.json")).image_reader_writer_class
    painter = Painter(scorer, reader, predicted_scans(ranked, scorer.dataset_json, images))

    def paint(numbered: tuple[int, Predicted]) -> CasePicture:
        number, case = numbered
        title = f"{number}. {case.case}" + (
            "" if case.trust.agreement is None else f": agreement {case.trust.agreement:.2f}"
        )
        remarks, others = case.trust.doubts[:MAX_REMARKS], case.trust.doubts[MAX_REMARKS:]
        remarks += [f"and {len(others)} more, in review.csv"] if others else []
        try:
            maps, grid = painter.read({"prediction": case.labels})
        except InputError as error:
            return CasePicture(title, [*remarks, f"There is no picture: {error}."], [], {})
        voxel = case.trust.dispute or busiest_voxel(maps["prediction"] > 0)
        voxel = [min(index, side - 1) for index, side in zip(voxel, grid.shape, strict=True)]
        return painter.paint(case.case, title, remarks, maps, grid, voxel)

    scored, notes = {each.labels for each in ranked}, []
    if others := [case for case, path in find_label_files(folder, scorer.ending)[0].items() if path not in scored]:
        notes.append(f"{len(others)} cases have no trust score, so they are not ranked: {some(others)}.")
    notes.append("Agreement is the mean Dice between the folds. They can agree and still be wrong.")
    doubtful = sum(bool(each.trust.doubts) for each in ranked)
    return Review(
        f"Predictions to check in {folder.resolve().name}",
        f"{doubtful} of {len(ranked)} cases have a warning or a low agreement.",
        Table(COLUMNS, [[each.case, each.trust.agreement, "; ".join(each.trust.doubts)] for each in ranked]),
        doubtful,
        notes,
        "Each case is cut where its folds differ most.",
        map_in_threads(paint, enumerate(ranked[:pictured], start=1)),
    )
