"""The end of a fold: predicts its validation cases, and writes the files that nnU-Net's validation writes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import blosc2
import numpy as np
import torch
import torch.distributed as dist
from nnunetv2.evaluation.evaluate_predictions import compute_metrics, save_summary_json
from nnunetv2.utilities.json_export import recursive_fix_for_json_export

from ..compat.datasets import load_case, open_dataset
from ..compat.preprocessed_files import list_case_names
from ..compat.preprocessing import ENSEMBLES_IN_READER_ORIENTATION
from ..core.errors import InputError
from ..core.files import publish
from ..core.threads import map_in_threads
from ..inference.engine import Stream, empty_labels, segment, use_streams
from ..inference.labelling import write_labels
from ..inference.model import Model
from ..inference.outputs import CaseOutput
from ..inference.overlap import overlap
from ..inference.preparation import Prepared, spacing_in_plans_order
from ..inference.resident_folds import ResidentFolds
from ..inference.sliding_window import SlidingWindow
from ..scans.geometry import get_reader_turn
from ..scans.orientation import Turn
from ..scans.reading import REORIENTING, read_scan
from ..scans.reorientation import reorient_properties_to_ras
from ..scans.writing import for_reorienting_writers
from ..store.checksums import is_valid_zip
from ..store.fold_folder import SUMMARY
from ..store.preprocessed import FULL_SHAPE, TRUTHS, CaseTurner, TurnedDataset, in_plans_order, stored_as

STEP_SIZE = 0.5
# NCCL gives up on a rank that it has not heard from for long.
CASES_PER_BARRIER = 20


class Loaded(NamedTuple):
    # In the network's orientation.
    case: Prepared
    # From the preprocessed data's orientation to that of the saved probabilities, which `properties` describe.
    output_turn: Turn
    properties: Mapping[str, Any]
    writer: type


@dataclass(frozen=True)
class FoldValidation:
    # With the one fold to validate.
    model: Model
    data_folder: Path
    previous_stage: str | None
    turner: CaseTurner
    device: torch.device
    save_probabilities: bool
    log: Callable[[str], None]

    def _truth(self, output: CaseOutput) -> Path:
        return self.data_folder.with_name(TRUTHS) / (output.name + output.ending)

    def _is_done(self, output: CaseOutput, since: float) -> bool:
        """A stock trainer that is killed leaves files half written."""
        own, stages = output.paths(self.save_probabilities), self.model.configuration.next_stage_names or ()
        for_stages = [self.model.folder.predictions_for(stage) / f"{output.name}.b2nd" for stage in stages]
        if not all(path.exists() and path.stat().st_mtime > since for path in (*own, *for_stages)):
            return False
        try:
            read_scan(own[:1], self.model.plans.image_reader_writer_class, is_label=True)
            for path in for_stages:
                blosc2.open(str(path), mode="r")[:]
        except (InputError, RuntimeError):
            return False
        return not self.save_probabilities or is_valid_zip(own[1])

    def _read(self, output: CaseOutput) -> Loaded:
        dataset = TurnedDataset(open_dataset(self.data_folder, [output.name], self.previous_stage), self.turner)
        image, _, previous, _ = load_case(dataset, output.name)
        previous = None if previous is None else previous[:]
        case = Prepared.of_preprocessed(image[:], previous, dataset.get_properties(output.name))
        properties = dataset.read_stored_properties(output.name)
        case = replace(case, turn=self.turner.turn(output.name, properties))
        writer = self.model.plans.image_reader_writer_class
        if not self.turner.is_for_reorienting_reader:
            return Loaded(case, Turn(), properties, writer)
        if not ENSEMBLES_IN_READER_ORIENTATION:
            file_order = stored_as(properties, is_trusted=True).order
            return Loaded(case, Turn(), for_reorienting_writers(properties, file_order), writer)
        properties = reorient_properties_to_ras(properties, self.turner.transpose.inverse.pick(properties[FULL_SHAPE]))
        return Loaded(case, get_reader_turn(properties), properties, REORIENTING[writer])

    def _label_next_stage(self, stage: str, case: str, stream: Stream) -> None:
        source = self.data_folder.with_name(self.model.plans.get_configuration(stage).data_identifier)
        if not list_case_names(source):
            self.log(f"{stage} is not preprocessed, so it gets no prediction of {case}.")
            return
        cases, turn = open_dataset(source, [case]), in_plans_order(stream.case.turn, self.turner.transpose)
        labels = empty_labels(self.model, load_case(cases, case).image.shape[1:])
        # nnU-Net decides whether there is a coarse axis by the first stage's spacing alone.
        spacing = self.model.spacing_for(spacing_in_plans_order(self.model, stream.case.properties))
        write_labels([stream.onto(turn.pick(labels.shape), spacing)], self.model.labels, turn.apply(labels))
        self.model.folder.predictions_for(stage).mkdir(parents=True, exist_ok=True)
        cases.save_seg(labels, str(self.model.folder.predictions_for(stage) / case))

    def _label(self, output: CaseOutput, output_turn: Turn, streams: list[Stream]) -> np.ndarray:
        (stream,) = streams
        if stages := self.model.configuration.next_stage_names:
            logits = stream.gathered()
            for stage in stages:
                self._label_next_stage(stage, output.name, stream.replaying(logits))
            stream = stream.replaying(logits)
        stream = replace(stream, case=replace(stream.case, turn=output_turn.inverse.then(stream.case.turn)))
        return segment([stream], output.reserve_probabilities if self.save_probabilities else None)

    @torch.inference_mode()
    def _compute(self, window: SlidingWindow, output: CaseOutput, loaded: Loaded) -> Callable[[], None]:
        self.log(f"predicting {output.name}")
        for earlier in output.existing_files():
            earlier.unlink()
        labels = use_streams([window], [loaded.case], partial(self._label, output, loaded.output_turn))
        return partial(output.write, labels, loaded.properties, loaded.writer, self._truth(output))

    def _predict(self, outputs: Sequence[CaseOutput], rank: int, ranks: int) -> None:
        folds, own = ResidentFolds(self.model, self.device, self.log), outputs[rank::ranks]
        compute = partial(self._compute, SlidingWindow(self.model, folds, STEP_SIZE, mirroring=True))
        for done, (output, error) in enumerate(overlap(own, self._read, compute, readers=1, writers=2), start=1):
            if error:
                output.discard()
                is_users = isinstance(error, InputError)
                raise InputError(f"Validation failed on {output.name}: {error}.") if is_users else error
            if ranks > 1 and done % CASES_PER_BARRIER == 0 and done <= len(outputs) // ranks:
                dist.barrier()
            folds.expect(folds.seconds / done * (len(own) - done))
        if ranks > 1:
            dist.barrier()

    def _summarise(self, outputs: Sequence[CaseOutput]) -> dict[str, Any]:
        """nnU-Net's summary, without the seconds that it takes to start a pool of processes."""
        labels, reader = self.model.labels, self.model.plans.image_reader_writer_class()
        classes = labels.foreground_regions if labels.has_regions else [int(c) for c in labels.foreground_labels]
        files = [(str(self._truth(output)), str(output.paths(False)[0])) for output in outputs]
        cases = map_in_threads(lambda pair: compute_metrics(*pair, reader, classes, labels.ignore_label), files)
        for case in cases:
            recursive_fix_for_json_export(case)
        names = list(cases[0]["metrics"][classes[0]])
        means = {c: {n: float(np.nanmean([case["metrics"][c][n] for case in cases])) for n in names} for c in classes}
        foreground = {name: float(np.mean([of_class[name] for of_class in means.values()])) for name in names}
        return {"metric_per_case": cases, "mean": means, "foreground_mean": foreground}

    def run(self, cases: Sequence[str], keep_since: float) -> dict[str, Any] | None:
        """Returns the summary, on the first rank. Its file is written last, and so marks a finished validation."""
        (fold,) = self.model.networks
        path, ending = self.model.folder.fold(fold) / SUMMARY, self.model.dataset_json["file_ending"]
        path.unlink(missing_ok=True)
        outputs = [CaseOutput(path.parent, str(case), ending) for case in sorted(cases)]
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self._predict([output for output in outputs if not self._is_done(output, keep_since)], rank, ranks)
        if rank:
            return None
        summary, unfinished = self._summarise(outputs), path.with_name(".summary.partial")
        save_summary_json(summary, str(unfinished))
        publish(unfinished, path)
        return summary
