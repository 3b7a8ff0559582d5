"""Reads ahead and writes behind in threads, with only a few cases in memory at a time."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice


def overlap[Item, Read](
    items: Iterable[Item],
    read: Callable[[Item], Read],
    compute: Callable[[Item, Read], Callable[[], None]],
    readers: int,
    writers: int,
) -> Generator[tuple[Item, BaseException | None], None, None]:
    """Each item when it is done, with what went wrong. `compute` runs here, and returns what a writer should do."""
    with ThreadPoolExecutor(max(1, readers)) as reading, ThreadPoolExecutor(max(1, writers)) as writing:
        waiting = iter(items)
        ahead: deque[tuple[Item, Future[Read]]] = deque()
        behind: deque[tuple[Item, Future[None]]] = deque()
        while True:
            ahead.extend((item, reading.submit(read, item)) for item in islice(waiting, readers + 1 - len(ahead)))
            if not ahead:
                break
            item = ahead[0][0]
            try:
                behind.append((item, writing.submit(compute(item, ahead.popleft()[1].result()))))
            except (Exception, SystemExit) as error:
                yield item, error
            while behind and (len(behind) > writers or behind[0][1].done()):
                item, written = behind.popleft()
                yield item, written.exception()
        for item, written in behind:
            yield item, written.exception()
