"""Holds every trainer to the plans, labels and split that its earlier folds had. Stock ones never look."""

import hashlib
import json
from pathlib import Path

from ..core.errors import InputError
from ..core.files import read_json, write_json
from ..planning.frozen_plans import require_same_data, require_same_labels, require_same_plans
from ..planning.networks import family_of
from ..store import folders
from ..store.fold_folder import INPUTS, finished_validation, validated_files
from ..store.model_folder import ModelFolder
from ..store.plans import resolve
from ..store.preprocessed import PreprocessedData
from ..store.settings import read_settings
from ..store.split_file import require_same_split, split_path


class ModelInputs:
    """What a fold of this results folder would be trained with now."""

    def __init__(self, model: ModelFolder) -> None:
        dataset, self._model, self._configuration = model.dataset, model, model.configuration
        preprocessed = folders.root(folders.PREPROCESSED) / dataset
        self._plans, self._dataset_json = (read_json(preprocessed / f"{n}.json") for n in (model.plans_name, "dataset"))
        self._data = PreprocessedData(self._plans, self._configuration)
        self._digest = hashlib.sha256(json.dumps([self._plans, self._dataset_json]).encode()).hexdigest()
        self._splits = {f"fold_{fold}": cases for fold, cases in enumerate(read_json(split_path(dataset)))}

    def write_record(self, fold_folder: Path) -> None:
        write_json(
            fold_folder / INPUTS,
            {"sha256": self._digest, "split": self._splits.get(fold_folder.name), "data": self._data.digest},
        )

    def _require_same_validation(self, fold_folder: Path) -> None:
        """All that is known of a stock fold which was started by hand."""
        if (summary := finished_validation(fold_folder)) and (split := self._splits.get(fold_folder.name)):
            validated = {name.removesuffix(self._dataset_json["file_ending"]) for name in validated_files(summary)}
            if changed := sorted(validated ^ set(split["val"])):
                raise InputError(
                    f"{fold_folder} was validated on another split than splits_final.json has now ({changed[0]} is "
                    "in only one of them): restore the split, or move that model away."
                )

    def require_unchanged(self) -> None:
        started, digests = sorted({path.parent for path in self._model.checkpoints()}), set()
        for folder in started:
            self._require_same_validation(folder)
            if (folder / INPUTS).exists():
                record = read_json(folder / INPUTS)
                require_same_data(record.get("data"), self._data, self._model)
                digests.add(record["sha256"])
                if record["split"] and folder.name in self._splits:
                    require_same_split(record["split"], self._splits[folder.name], folder)
        if not started:
            return
        saved = self._model.plans()
        if recorded := read_settings(resolve(saved, self._configuration)).data:
            require_same_data(recorded.digest, self._data, self._model)
        # Some trainers edit the plans before they save them, so the saved ones can differ with nothing changed.
        if self._digest not in digests:
            family = family_of(resolve(saved, self._configuration))
            require_same_plans(saved, self._plans, self._configuration, family)
            require_same_labels(self._dataset_json, self._model)
