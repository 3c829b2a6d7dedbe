"""A thread pool for per-tensor jobs. NumPy, the CRCs and file I/O release the GIL."""

import threading
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from itertools import compress
from queue import SimpleQueue
from typing import Any

WORKER_COUNT = 2  # saturates a disk; each extra worker adds one window to the peak memory

_thread_state = threading.local()  # a worker thread has the attribute `caller`


def map_in_parallel[T, R](job: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return `job(item)` for each of `items`, in order. An error or Ctrl-C cancels the jobs that have not started."""
    caller = _CallingThread()
    pool = ThreadPoolExecutor(WORKER_COUNT, initializer=setattr, initargs=(_thread_state, "caller", caller))
    try:
        futures = [pool.submit(copy_context().run, job, item) for item in items]
        return [caller.serve_until(future) for future in futures]
    finally:
        caller.has_returned = True
        pool.shutdown(cancel_futures=True)


def filter_in_parallel[T](predicate: Callable[[T], bool], items: Collection[T]) -> list[T]:
    return list(compress(items, map_in_parallel(predicate, items)))


def run_on_calling_thread[R](function: Callable[[], R]) -> R:
    """Run `function` on the thread that started the pool's jobs, or directly outside a job.

    Jobs use a GPU only through this: two threads can crash MPS, and each thread has its own current CUDA stream.
    """
    caller: _CallingThread | None = getattr(_thread_state, "caller", None)
    return caller.request(function) if caller else function()


class _CallingThread:
    """The thread that started the jobs. While it waits for them, it runs the functions that they submit."""

    def __init__(self) -> None:
        self.has_returned = False
        self._requests: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()

    def request[R](self, function: Callable[[], R]) -> R:
        response: Future[R] = Future()
        self._requests.put((function, response))
        while not wait([response], timeout=0.05).done:
            if self.has_returned:
                raise CancelledError
        return response.result()

    def serve_until[R](self, job: Future[R]) -> R:
        job.add_done_callback(lambda _: self._requests.put(None))
        while request := self._requests.get():
            function, response = request
            response.set_result(run_on_calling_thread(function))  # this thread may be a worker itself
            del request, function, response  # they may reference a whole tensor
        return job.result()
