"""Times `nnunet-ext predict` beside `nnUNetv2_predict_streaming`, with the same flags."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from nnunet_ext.store import folders

from ..report import default_device, hardware, print_header, print_row
from . import comparisons
from .comparisons import Bench, Rows
from .ensembles import whole_ensemble
from .kinds import kinds_of_job
from .large_ct import prepare_ct


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.prediction", description=__doc__)
    parser.add_argument("-device", default=default_device())
    parts = parser.add_subparsers(dest="part", required=True)
    ct = parts.add_parser("ct", help="two CTs of 512×512×150 and a U-Net at 1.5 mm, without mirroring")
    ct.add_argument("-o", dest="work", type=Path, required=True, help="keeps the CT and the fitted models")
    ct.add_argument("--files", nargs=2, type=Path, metavar=("IMAGE", "LABELS"), help="default: a phantom")
    ct.add_argument("--many_classes", action="store_true", help="only the memory for 117 classes on 512×512×600")
    ensemble = parts.add_parser("ensemble", help="five trained folds with mirroring, whole and with --fast")
    ensemble.add_argument("-i", dest="images", type=Path, required=True)
    ensemble.add_argument("--labels", type=Path, required=True, help="the truth of those images")
    ensemble.add_argument("--cases", type=int, required=True)
    ensemble.add_argument("--stock", type=Path, required=True, metavar="MODEL_DIR")
    ensemble.add_argument("--ours", nargs="+", type=Path, default=[], metavar="MODEL_DIR")
    kinds = parts.add_parser("kinds", help="one scan, probabilities, a cascade, 2D and our networks, all untrained")
    kinds.add_argument("-d", dest="dataset", required=True, help="one that nnU-Net has planned")
    kinds.add_argument("--cases", type=int, required=True)
    folder = parts.add_parser("folder", help="the first cases of a folder, with models of yours")
    folder.add_argument("-i", dest="images", type=Path, required=True)
    folder.add_argument("--cases", type=int, required=True)
    folder.add_argument("--stock", type=Path, required=True, metavar="MODEL_DIR")
    folder.add_argument("--ours", nargs="+", type=Path, default=[], metavar="MODEL_DIR", help="five folds of each")
    folder.add_argument("--growth", type=Path, metavar="MODEL_DIR", help="run this on ten times the cases too")
    folder.add_argument("--disable_tta", action="store_true")
    return parser.parse_args()


def _rows(arguments: argparse.Namespace, scratch: Path) -> Rows:
    if arguments.part == "ct":
        measure = comparisons.many_classes if arguments.many_classes else comparisons.large_ct
        yield from measure(Bench(scratch, arguments.device, mirroring=False), arguments.work)
        return
    if arguments.part == "ensemble":
        bench = Bench(scratch, arguments.device, mirroring=True)
        images = bench.cases(arguments.images, arguments.cases)
        yield from whole_ensemble(bench, arguments.stock, arguments.ours, images, arguments.labels)
        return
    if arguments.part == "kinds":
        bench = Bench(scratch, arguments.device, mirroring=True)
        yield from kinds_of_job(bench, folders.dataset_name(arguments.dataset), arguments.cases)
        return
    bench = Bench(scratch, arguments.device, not arguments.disable_tta)
    images = bench.cases(arguments.images, arguments.cases)
    yield from comparisons.same_model(bench, arguments.stock, images, is_large_ct=False)
    if arguments.ours:
        yield from comparisons.five_folds(bench, arguments.stock, arguments.ours, images)
    if arguments.growth:
        more = bench.cases(arguments.images, 10 * arguments.cases)
        yield from comparisons.growth(bench, arguments.growth, images, more, "cases")


def main() -> None:
    arguments = _arguments()
    if arguments.part == "ct":
        prepare_ct(arguments.work.resolve(), arguments.files, "many" if arguments.many_classes else "stock")
    print_header(hardware(arguments.device), ["Measure", "Result"])
    with TemporaryDirectory() as scratch:
        for row in _rows(arguments, Path(scratch)):
            print_row(*row)


if __name__ == "__main__":
    main()
