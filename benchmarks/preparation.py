"""How long the commands around training take: help, planning a large CT dataset, and the dataset check."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from nnunet_ext.core.files import read_json, write_json
from nnunet_ext.data.phantoms import write_phantom_dataset
from nnunet_ext.store import folders

from .report import against, hardware, print_header, print_row

VERIFY = "from nnunetv2.experiment_planning.verify_dataset_integrity import verify_dataset_integrity as v; v({!r}, {})"


def seconds(*command: object, **variables: str) -> float:
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), env={**os.environ, **variables}, capture_output=True, check=True)
    return time.perf_counter() - start


def time_planning(root: Path) -> None:
    """Tiny scans with the fingerprint of 512×512×300 CTs, so that all three configurations are planned."""
    variables = {name: str(root / name) for name in (folders.RAW, folders.PREPROCESSED, folders.RESULTS)}
    dataset = "Dataset902_LargeCT"
    write_phantom_dataset(root / folders.RAW / dataset, 2, 0)
    seconds("nnUNetv2_extract_fingerprint", "-d", 902, "-np", 1, **variables)
    path = root / folders.PREPROCESSED / dataset / "dataset_fingerprint.json"
    write_json(path, {**read_json(path), "spacings": [[1.5, 0.8, 0.8]] * 2, "shapes_after_crop": [[300, 512, 512]] * 2})
    # This first run preprocesses, which the others then reuse.
    seconds("nnunet-ext", "plan", "-d", dataset, "--network", "unet", **variables)
    for network, gib in (("scanext", 8), ("scanext", 24), ("3dtu", 8)):
        taken = seconds("nnunet-ext", "plan", "-d", dataset, "--network", network, "--gpu-memory", gib, **variables)
        print_row(f"plan --network {network} --gpu-memory {gib}", against(taken, 30, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-d", dest="datasets", nargs="*", default=[], help="raw datasets to check")
    print_header(hardware("cpu"), ["Command", "Seconds"])
    print_row("--help", against(seconds("nnunet-ext", "--help"), 0.5))
    for dataset in map(folders.dataset_name, parser.parse_args().datasets):
        stock = seconds(sys.executable, "-c", VERIFY.format(str(folders.root(folders.RAW) / dataset), os.cpu_count()))
        ours = seconds("nnunet-ext", "check", "-d", dataset)
        print_row(f"check -d {dataset}", f"{against(ours, stock, 1)} (nnU-Net's check: {stock:.1f})")
    with TemporaryDirectory() as root:
        time_planning(Path(root))


if __name__ == "__main__":
    main()
