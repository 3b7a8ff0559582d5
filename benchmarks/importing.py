"""Times `nnunet-ext import` beside SimpleITK's bare read and write of the same DICOM series, both on all cores."""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import psutil
import SimpleITK as sitk
from pydicom.uid import generate_uid

from nnunet_ext.store import folders

from .prediction.large_ct import enlarged
from .report import against, hardware, print_header, print_row

TIME, MEMORY = 1.5, 1.1
BARE = """
import os, sys, SimpleITK as sitk
from concurrent.futures import ThreadPoolExecutor
def convert(case):
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(f"{sys.argv[1]}/series"))
    sitk.WriteImage(image, f"{sys.argv[2]}/{case}_0000.nii.gz")
    sitk.WriteImage(sitk.ReadImage(f"{sys.argv[1]}/labels.nii.gz"), f"{sys.argv[2]}/{case}.nii.gz")
with ThreadPoolExecutor(os.cpu_count()) as pool:
    list(pool.map(convert, range(int(sys.argv[3]))))
"""


def _write_series(image: sitk.Image, folder: Path) -> None:
    folder.mkdir()
    writer, (series, study, frame) = sitk.ImageFileWriter(), (generate_uid() for _ in range(3))
    writer.KeepOriginalImageUIDOn()
    cosines = [image.GetDirection()[index] for index in (0, 3, 6, 1, 4, 7)]
    for number in range(image.GetDepth()):
        plane, position = (
            sitk.Cast(image[:, :, number], sitk.sitkInt16),
            image.TransformIndexToPhysicalPoint((0, 0, number)),
        )
        tags = {
            "0008|0060": "CT",
            "0020|000e": series,
            "0020|000d": study,
            "0020|0052": frame,
            "0008|0018": generate_uid(),
        }
        tags |= {"0020|0032": "\\".join(f"{mm:.4f}" for mm in position), "0020|0037": "\\".join(map(str, cosines))}
        for tag, value in tags.items():
            plane.SetMetaData(tag, value)
        writer.SetFileName(str(folder / f"{number}.dcm"))
        writer.Execute(plane)


def _seconds_and_gigabytes(command: list[object], **variables: str) -> tuple[float, float]:
    start, peak = time.perf_counter(), 0
    environment = {**psutil.Process().environ(), **variables}
    with psutil.Popen(list(map(str, command)), env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
    if process.returncode:
        sys.exit(f"{command[0]} failed.")
    return time.perf_counter() - start, peak / 1e9


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.importing", description=__doc__)
    parser.add_argument(
        "files", nargs=2, type=Path, metavar="FILE", help="a CT and its labels, to upsample to 512×512×150"
    )
    parser.add_argument("--cases", type=int, default=2, help="and then ten times as many")
    arguments, peaks = parser.parse_args(), []
    print_header(hardware("cpu"), ["Cases", "SimpleITK, s", "import, s", "Ratio", "Peak GB of import"])
    with TemporaryDirectory() as scratch:
        work, (image, labels) = Path(scratch), map(sitk.ReadImage, arguments.files)
        _write_series(enlarged(image, sitk.sitkLinear), work / "series")
        sitk.WriteImage(enlarged(labels, sitk.sitkNearestNeighbor), work / "labels.nii.gz")
        for cases in (arguments.cases, 10 * arguments.cases):
            rows = [f"case{number},series,labels.nii.gz" for number in range(cases)]
            (work / "cases.csv").write_text("\n".join(["case,image:CT,labels", *rows]))
            bare, _ = _seconds_and_gigabytes([sys.executable, "-c", BARE, work, mkdtemp(dir=work), cases])
            command = [
                Path(sys.executable).with_name("nnunet-ext"),
                "import",
                work / "cases.csv",
                "-d",
                1,
                "--name",
                "CT",
            ]
            places = dict.fromkeys((folders.RAW, folders.PREPROCESSED, folders.RESULTS), mkdtemp(dir=work))
            ours, peak = _seconds_and_gigabytes(command, **places)
            peaks.append(peak)
            print_row(cases, f"{bare:.1f}", f"{ours:.1f}", against(ours / bare, TIME), against(peak, MEMORY * peaks[0]))


if __name__ == "__main__":
    main()
