"""Spreads a stream of work over threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

_ITEMS_FOR_EACH_THREAD = 3  # so that one slow item does not leave the other threads without work


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result]:
    """As `map`, in order, and only a few items ahead of the caller. `items` is read on the caller's thread."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="convchain")
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            while pending and (pending[0].done() or len(pending) >= threads * _ITEMS_FOR_EACH_THREAD):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
