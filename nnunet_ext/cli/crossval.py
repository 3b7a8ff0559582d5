import signal
from typing import Annotated

from typer import Option

from ..core.errors import InputError
from ..store import folders
from .options import Dataset, Device, Minutes

DEFAULT_TRAINER = "nnUNetTrainer3DTU"


def crossval(
    dataset: Dataset,
    configuration: Annotated[
        str, Option("-c", metavar="CONFIG", help="A cascade brings its first stage.")
    ] = "3d_fullres",
    trainers: Annotated[
        list[str] | None, Option("-tr", metavar="TRAINER...", help=f"Ours or any other. Default: {DEFAULT_TRAINER}.")
    ] = None,
    minutes: Minutes = None,
    plans: Annotated[list[str] | None, Option("-p", metavar="PLANS...", help="One, or one for each trainer.")] = None,
    folds: Annotated[list[str] | None, Option("-f", metavar="FOLD...", help="Default: all of the split.")] = None,
    device: Device = None,
    gpus: Annotated[list[int] | None, Option(metavar="N...", help="Default: all that are visible.")] = None,
    gpus_per_fold: Annotated[int, Option("-num_gpus", min=1, help="GPUs that each fold spans.")] = 1,
    npz: Annotated[bool, Option("--npz", help="Keep the validation's probabilities.")] = False,
    slurm: Annotated[bool, Option("--slurm", help="Submit each fold as a job that requeues itself.")] = False,
    sbatch: Annotated[list[str] | None, Option(metavar="KEY=VALUE...", help="Such as partition=gpu.")] = None,
) -> None:
    """Train, resume and validate every fold that is not finished. Running it again never loses work.

    With --minutes, it starts from the raw data if need be, and ends with a report.
    """
    dataset = folders.dataset_name(dataset)

    from ..core.device import choose_device
    from ..crossval.jobs import STOCK_PLANS, pair_with_plans, plan_jobs
    from ..crossval.local import LocalRunner, gpu_slots
    from ..crossval.outcome import closing_lines
    from ..crossval.preparation import plan_for_minutes
    from ..crossval.slurm import SlurmRunner
    from ..crossval.supervise import DONE, Runner, supervise

    # A cluster's login node has no GPU to go by, and the CPU is known to be there without asking torch.
    device = (
        (device or "cuda") if device == "cpu" or (slurm and device in (None, "cuda")) else choose_device(device).type
    )
    if (gpus and (slurm or device == "cpu")) or (gpus_per_fold > 1 and device == "cpu"):
        raise InputError("--gpus picks among this machine's GPUs, and -num_gpus needs CUDA.")
    if sbatch and not slurm:
        raise InputError("--sbatch needs --slurm.")
    flags = ["-device", device, "-num_gpus", str(gpus_per_fold), *["--npz"] * npz]
    if minutes is None:
        pairs = pair_with_plans(dataset, trainers or [DEFAULT_TRAINER], plans or [STOCK_PLANS], configuration)
    elif plans or gpus_per_fold > 1:
        raise InputError("--minutes makes its own plans, for one device a fold; leave out -p and -num_gpus.")
    else:
        pairs = plan_for_minutes(dataset, trainers or [DEFAULT_TRAINER], configuration, minutes)
    jobs = plan_jobs(dataset, pairs, configuration, folds or (), flags)
    runner: Runner
    if slurm:
        runner = SlurmRunner(sbatch or (), gpus_per_fold if device == "cuda" else 0)
    elif device == "cuda":
        import torch

        runner = LocalRunner(gpu_slots(gpus or (), torch.cuda.device_count(), gpus_per_fold))
    else:
        runner = LocalRunner([{}])
    earlier_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        states = supervise(jobs, runner)
    except KeyboardInterrupt:
        raise SystemExit(runner.leave()) from None
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)
    print("", *closing_lines(states, configuration), sep="\n")
    if unfinished := sum(state != DONE for state in states.values()):
        raise InputError(f"{unfinished} of {len(jobs)} folds did not finish. Run the same command to try them again.")
    held_out = (job.model for job in jobs if job.fold != "all" and job.configuration == configuration)
    if minutes and (names := list(dict.fromkeys(model.name for model in held_out))):
        from ..evaluation.cross_validations import compare_models
        from ..evaluation.study_report import StudyReport

        folder = folders.root(folders.RESULTS) / dataset / f"report_{minutes:g}min"
        print(f"Report: {StudyReport.of(compare_models(dataset, names)).write_cross_validation(folder)}")
