"""Time, memory and arithmetic of training, for our networks beside stock nnU-Net and other peers."""

import argparse
from collections.abc import Sequence
from contextlib import nullcontext

import torch

from nnunet_ext.store import folders

from .contenders import OTHERS, OURS
from .measure import Job, measure, seconds_each
from .report import against, default_device, hardware, print_header, print_row
from .synthetic import GEOMETRIES, synthetic_dataset

# The most that ours may take of stock nnU-Net's: step, iteration, memory.
CPU_TARGETS, CPU_DATASET_TARGETS, GPU_TARGETS = (0.25, 0.30, None), (None, 0.40, None), (None, 0.35, 0.65)


def matrix_rate(device: torch.device) -> float:
    """Operations per second of a large product, through the faster of torch's two libraries for it."""
    size, dtype = (8192, torch.float16) if device.type == "cuda" else (2048, torch.float32)
    a, b = torch.randn(2, size, size, device=device, dtype=dtype)
    image, weight = a.view(1, size // 32, 32, size).permute(0, 3, 1, 2), b[:, :, None, None]
    products = [lambda: a @ b, lambda: torch.nn.functional.conv2d(image, weight)]
    return 2 * size**3 / min(seconds_each(product, 2, device) for product in products for _ in range(5))


def compare(dataset: str, contenders: Sequence[str], device: str, steps: int, title: str, targets: Sequence) -> None:
    rate = matrix_rate(torch.device(device))
    columns = ["Trainer", "Parameters", "GMACs", "Step s", "× stock", "Iteration s", "× stock", "Peak GiB", "× stock"]
    print_header(f"{title}. {hardware(device)}. Matrix rate {rate / 1e9:.0f} GFLOP/s.", [*columns, "Of matrix rate"])
    stock = None
    for name in ["stock", *(name for name in contenders if name != "stock")]:
        # Ours are quick, and their augmentation runs in line and varies from batch to batch, so they get more turns.
        iterations = 4 * steps if name in OURS and device == "cpu" else steps
        warm_up = 20 if device == "cuda" else 1
        result = measure(Job(name, dataset, device, steps, iterations, warm_up, counts_macs=True))
        stock, cells = stock or result, []
        for figure, target in zip(("step_seconds", "iteration_seconds", "peak_gib"), targets, strict=True):
            value = getattr(result, figure)
            cells += [f"{value:.3g}", against(value / getattr(stock, figure), target if name in OURS else None)]
        # A multiply-add is two operations, and the backward pass has twice as many as the forward pass.
        share = 6 * result.macs_per_patch * result.batch_size / result.step_seconds / rate
        print_row(name, f"{result.parameters / 1e6:.1f}M", f"{result.macs_per_patch / 1e9:.1f}", *cells, f"{share:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--geometry", choices=GEOMETRIES, default="abdomen")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("-d", dest="dataset", help="a preprocessed dataset's default plans, in place of a geometry")
    parser.add_argument("--contenders", nargs="+", choices=[*OURS, *OTHERS], default=[*OURS, *OTHERS])
    parser.add_argument("--steps", type=int, help="default: 3 on the CPU, 100 on a GPU")
    parser.add_argument("-device", default=default_device())
    arguments = parser.parse_args()
    on_gpu, geometry = arguments.device == "cuda", GEOMETRIES[arguments.geometry]
    if arguments.dataset:
        title = folders.dataset_name(arguments.dataset)
        source, targets = nullcontext(title), CPU_DATASET_TARGETS
    else:
        title = f"{geometry}, batch {arguments.batch}"
        source, targets = synthetic_dataset(geometry, arguments.batch), CPU_TARGETS
    with source as dataset:
        steps = arguments.steps or (100 if on_gpu else 3)
        compare(dataset, arguments.contenders, arguments.device, steps, title, GPU_TARGETS if on_gpu else targets)


if __name__ == "__main__":
    main()
