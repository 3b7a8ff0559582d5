import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

# Each thread holds one case in memory.
MAX_THREADS = 8


def allowed_threads() -> int:
    """The cores that this process may run on, or fewer if `OMP_NUM_THREADS` says so."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # OpenMP takes a list, with a number for each level of nesting.
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(asked)) if asked.isdecimal() and int(asked) else cores


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Decompression and NumPy release the interpreter's lock, and threads start at once."""
    with ThreadPoolExecutor(min(MAX_THREADS, allowed_threads())) as pool:
        return list(pool.map(function, items))
