"""The test files that have CUDA tests. Collecting the others is slow, and needs packages that GPU hosts lack."""

import re
from pathlib import Path

TESTS_DIRECTORY = Path(__file__).parents[2] / "tests"
CUDA_MARKS = r"mark\.(cuda|triton)\b|compiling_devices|ON_A_REAL_GPU"


def list_cuda_test_files() -> list[str]:
    return [str(path) for path in sorted(TESTS_DIRECTORY.rglob("test_*.py")) if re.search(CUDA_MARKS, path.read_text())]
