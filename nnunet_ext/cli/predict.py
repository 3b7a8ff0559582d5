import gc
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from ..core.errors import InputError
from ..store import folders
from ..store.fold_folder import FINAL
from .options import Device, Plans

MAX_NAMED_CASES = 20
Output = Annotated[Path, Option("-o", metavar="FOLDER", help="Where the files go.")]
ModelDataset = Annotated[str | None, Option("-d", metavar="DATASET", help="With -c, -tr and -p, names a model.")]
Configuration = Annotated[str | None, Option("-c", metavar="CONFIG", help="Such as 3d_fullres.")]
Trainer = Annotated[str, Option("-tr", metavar="TRAINER")]
Folds = Annotated[list[str] | None, Option("-f", metavar="FOLD...", help="Default: the folds that exist.")]
Checkpoint = Annotated[str, Option("-chk", metavar="FILE", help="The checkpoint's name, as .pth or .safetensors.")]


def _models(
    given: Sequence[Path], dataset: str | None, trainer: str, plans: str, configuration: str | None
) -> list[Path]:
    if dataset and configuration:
        from ..store.model_folder import ModelFolder

        return [ModelFolder.of(folders.dataset_name(dataset), trainer, plans, configuration).path, *given]
    if not given or dataset or configuration:
        raise InputError("Name a model with -m MODEL_DIR, or with both -d and -c.")
    return list(given)


def _cases_to_look_at(folder: Path) -> Iterator[str]:
    from ..inference.output_folder import read_predictions

    cases = read_predictions(folder)
    doubtful = [each for each in cases if each.trust.doubts]
    if cases and not doubtful:
        yield "No case has a warning or a low agreement."
    elif doubtful:
        command = shlex.join(["nnunet-ext", "review", "-i", str(folder), "-o", str(folder / "review")])
        yield f"Look at {len(doubtful)} of the {len(cases)} cases. `{command}` shows them all."
        for each in doubtful[:MAX_NAMED_CASES]:
            first, *others = each.trust.doubts
            yield f"  {each.case}: {first}" + f" (and {len(others)} more)" * bool(others)


def predict(
    source: Annotated[
        Path, Option("-i", metavar="SCANS", help="A folder of volumes or DICOM files, a file, or a table.")
    ],
    output: Output,
    models: Annotated[
        list[Path] | None, Option("-m", metavar="MODEL_DIR...", help="Or bundles. Several are ensembled.")
    ] = None,
    dataset: ModelDataset = None,
    configuration: Configuration = None,
    trainer: Trainer = "nnUNetTrainer",
    plans: Plans = "nnUNetPlans",
    folds: Folds = None,
    checkpoint: Checkpoint = FINAL,
    formats: Annotated[
        list[str] | None, Option("--format", metavar="nifti|rtstruct|seg...", help="Default: the model's.")
    ] = None,
    step_size: Annotated[float, Option("-step_size", help="Between tiles, as a share of the patch.")] = 0.5,
    disable_tta: Annotated[bool, Option("--disable_tta", help="Do not mirror.")] = False,
    fast: Annotated[bool, Option("--fast", help="Run folds and mirrorings only where they disagree.")] = False,
    fp32: Annotated[bool, Option("--fp32", help="Do without half precision.")] = False,
    save_probabilities: Annotated[bool, Option("--save_probabilities", help="Also write .npz files.")] = False,
    resume: Annotated[bool, Option("--continue_prediction", "--c", help="Skip the cases that are done.")] = False,
    postprocessing: Annotated[
        Path | None, Option(metavar="FILE", help="As chosen by crossval or nnUNetv2_find_best_configuration.")
    ] = None,
    previous_stage: Annotated[
        Path | None,
        Option("-prev_stage_predictions", metavar="FOLDER", help="Default: run a cascade's first stage too."),
    ] = None,
    parts: Annotated[int, Option("-num_parts", help="Share the cases among this many commands.")] = 1,
    part: Annotated[int, Option("-part_id", help="Which of them this is, from 0.")] = 0,
    readers: Annotated[int | None, Option("-npp", min=0, envvar="nnUNet_npp", help="Cases read ahead.")] = None,
    writers: Annotated[int | None, Option("-nps", min=0, envvar="nnUNet_nps", help="Cases written behind.")] = None,
    as_stored: Annotated[bool, Option("--as_stored", help="Ignore the orientation in the scans' headers.")] = False,
    allow_unusual: Annotated[
        bool, Option("--allow_unusual", help="Also predict scans that are plainly unlike the training scans.")
    ] = False,
    device: Device = None,
    not_on_device: Annotated[bool, Option("--not_on_device", help="Keep the volumes in the host's memory.")] = False,
    no_bar: Annotated[bool, Option("--disable_progress_bar", help="A line per case in its place.")] = False,
    verbose: Annotated[bool, Option("--verbose", help="A line per case as well.")] = False,
) -> None:
    """Predict with any nnU-Net model or ensemble. Takes the flags of nnUNetv2_predict."""
    folders_of_models = _models(models or (), dataset, trainer, plans, configuration)
    if not source.exists():
        raise InputError(f"The input {source} does not exist.")

    # The libraries' objects last to the end, and the collector would walk them all, again and again and at exit.
    gc.disable()
    import torch

    from ..core.device import choose_device, file_threads, prepare_process
    from ..core.progress_bar import progress_bar
    from ..inference import Predictor

    gc.freeze()
    gc.enable()
    predictor = Predictor(
        folders_of_models,
        folds,
        checkpoint=checkpoint,
        device=choose_device(device),
        step_size=step_size,
        mirroring=not disable_tta,
        postprocessing=postprocessing,
        volumes_on_device=not not_on_device,
        reorient=not as_stored,
        allow_unusual=allow_unusual,
        fast=fast,
        fp32=fp32,
    )
    torch.backends.cudnn.benchmark = True
    prepare_process(predictor.device)
    for model in predictor.models:
        print(f"{model.folder.name}, folds {' '.join(map(str, model.networks))}, on {predictor.device}")
    with progress_bar("cases", not no_bar) as bar:
        task = bar.add_task("Predicting", total=None)

        def report(name: str, problem: str | None, total: int) -> None:
            bar.update(task, advance=1, total=total)
            if problem:
                print(f"{name} failed: {problem}", file=sys.stderr, flush=True)
            elif verbose or bar.disable:
                print(f"done with {name}", flush=True)

        failures = predictor.predict_folder(
            source,
            output,
            formats=[name.lower() for name in formats or ()],
            save_probabilities=save_probabilities,
            resume=resume,
            previous_stage=previous_stage,
            part=(part, parts),
            readers=file_threads(predictor.device) if readers is None else readers,
            writers=file_threads(predictor.device) if writers is None else writers,
            report=report,
        )
    if fast:
        print(f"Ran {predictor.share_of_passes:.1%} of the whole ensemble's passes.")
    if not failures:
        print(f"The predictions are in {output}")
    for line in _cases_to_look_at(output):
        print(line)
    if failures:
        raise InputError(f"No prediction of {', '.join(sorted(failures))}. Any other cases are in {output}.")


def export(
    output: Annotated[Path, Option("-o", metavar="FOLDER|FILE.zip", help="Where the files go.")],
    model: Annotated[Path | None, Option("-m", metavar="MODEL_DIR")] = None,
    dataset: ModelDataset = None,
    configuration: Configuration = None,
    trainer: Trainer = "nnUNetTrainer",
    plans: Plans = "nnUNetPlans",
    folds: Folds = None,
    checkpoint: Checkpoint = FINAL,
    bundle: Annotated[bool, Option("--bundle", help="Write one zip file to pass on, in place of ONNX.")] = False,
    postprocessing: Annotated[Path | None, Option(metavar="FILE", help="For the bundle, as crossval chose it.")] = None,
) -> None:
    """Write each fold as ONNX, with a JSON file of the preprocessing, or the model as a bundle."""
    folder, *others = _models([model] if model else [], dataset, trainer, plans, configuration)
    if others:
        raise InputError("Name one model: with -m, or with -d and -c.")
    if postprocessing and not bundle:
        raise InputError("--postprocessing goes with --bundle.")

    from ..inference.model import load_model

    if bundle:
        from ..inference.bundle import write_bundle

        path = output if output.suffix.lower() == ".zip" else output / f"{folder.resolve().name}.zip"
        write_bundle(load_model(folder, folds, checkpoint), checkpoint, postprocessing, path)
        print(f"Wrote {path}")
        return

    from ..inference.onnx_export import DESCRIPTION, export_model

    for path, error in export_model(load_model(folder, folds, checkpoint), output).items():
        print(f"Wrote {path}. onnxruntime differs from torch by {error:.1e} of the largest logit.")
    print(f"Wrote {output / DESCRIPTION}")
