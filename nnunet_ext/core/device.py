"""How training and prediction use a device: precision, compilation, threads, workers and memory."""

import ctypes
import os
import platform
from collections.abc import Sequence
from math import prod

import torch
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA

from .errors import InputError
from .threads import allowed_threads

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# Compiling takes a minute or more, and saves a part of every pass.
COMPILE_FROM_SECONDS = 900
# Smaller passes are mostly overhead, and the casts would add to it.
BF16_FROM_VOXELS = 40_000
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


def choose_device(name: str | None) -> torch.device:
    """Without a name, CUDA if it is there."""
    available = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    if name is not None and name not in available:
        raise InputError(f"-device {name} is not available here; use {' or '.join(available)}.")
    return torch.device(name or available[0])


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if is_cuda(device) else device.type


def has_fast_bf16(device: torch.device) -> bool:
    """In hardware. Emulated, it is many times slower than fp32."""
    if is_cuda(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def repays_bf16(device: torch.device, patch: Sequence[int]) -> bool:
    """On the CPU, in place of fp32."""
    return device.type == "cpu" and has_fast_bf16(device) and prod(patch) >= BF16_FROM_VOXELS


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`nnunet` is nnU-Net's choice, and the precision that its predictor will use: fp16 on CUDA, else fp32."""
    if precision == "nnunet":
        return torch.float16 if is_cuda(device) else torch.float32
    if precision == "bf16" and is_cuda(device) and not has_fast_bf16(device):
        raise InputError("precision=bf16 needs an Ampere or newer GPU; use auto, fp16 or fp32 on this one.")
    return DTYPES[precision]


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype if enabled else None, enabled)


def repays_compiling(device: torch.device, seconds_ahead: float) -> bool:
    """`nnUNet_compile` overrides the answer."""
    told = os.environ.get("nnUNet_compile")  # noqa: SIM112
    return told.lower() in ("true", "1", "t") if told else is_cuda(device) and seconds_ahead > COMPILE_FROM_SECONDS


def should_use_channels_last(device: torch.device, is_compiled: bool) -> bool:
    """For nnU-Net's own networks. Uncompiled on CUDA, torch's instance norm has no channels-last kernel."""
    return device.type == "cpu" or is_compiled


def data_workers(device: torch.device) -> int:
    """On the CPU, workers would only take cores from the step."""
    return 0 if device.type == "cpu" else get_allowed_n_proc_DA()


def file_threads(device: torch.device) -> int:
    """How many cases prediction reads ahead, and writes behind."""
    return 3 if is_cuda(device) else 1


def reuse_freed_memory() -> None:
    """Has glibc keep freed blocks for the next step, for the rest of the process.

    By default it returns each large tensor to the kernel, and the next one pays for every page again.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


def prepare_process(device: torch.device) -> None:
    """For a process whose main work is to train or to predict."""
    if device.type == "cpu":
        reuse_freed_memory()
        # nnU-Net's commands take a thread for every core of the machine, whatever the job was given.
        torch.set_num_threads(min(torch.get_num_threads(), allowed_threads()))


def seed_generators(seed: int, device: torch.device) -> None:
    if is_cuda(device):
        # torch.manual_seed would also queue a call, with its traceback, for each kind of device that is absent.
        torch.default_generator.manual_seed(seed)
        torch.cuda.manual_seed(seed)
    else:
        torch.manual_seed(seed)


def wait_for(device: torch.device) -> None:
    if is_cuda(device):
        torch.cuda.synchronize(device)


def total_bytes() -> int | None:
    """Of the first GPU, if there is one."""
    return torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else None


def held_bytes(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if is_cuda(device) else 0


def free_bytes(device: torch.device) -> float:
    if not is_cuda(device):
        return float("inf")
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - held_bytes(device)
