"""Threads for compiled kernels, and progress bars."""

import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import Any, TypeVar

from survweight.base.checks import check_integer

Item = TypeVar("Item")
Result = TypeVar("Result")

_PROGRESS_DELAY_SECONDS = 2.0


class _ThreadState(threading.local):
    in_worker = False


class _ProcessWide:
    """A context that acts on the whole process: the first thread in opens it, the last closes."""

    def __init__(self, open_context: Callable[[], AbstractContextManager[Any]]) -> None:
        self.lock = threading.Lock()
        self._open_context = open_context
        self._holders = 0
        self._opened = ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if not self._holders:
                self._opened.enter_context(self._open_context())
            self._holders += 1

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self._holders -= 1
            if not self._holders:
                self._opened.close()


@cache
def _blas_controller() -> Any:
    import scipy.linalg  # noqa: F401  (SciPy has its own BLAS, which must be loaded to be found)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


_state = _ThreadState()
_blas = _ProcessWide(lambda: _blas_controller().limit(limits=1))
_filters = _ProcessWide(warnings.catch_warnings)


def serial_blas() -> AbstractContextManager[None]:
    """Run BLAS on one thread: its idle threads spin, and would starve ours."""
    return _blas


def restored_warning_filters() -> AbstractContextManager[None]:
    """Put the warning filters back once no thread is running outside code.

    Such code uses `warnings.catch_warnings`, and threads that leave it out of turn restore each
    other's temporary filters for good.
    """
    return _filters


@contextmanager
def as_worker() -> Iterator[None]:
    """Mark this thread as one of several, so that work inside it stays serial and silent."""
    before, _state.in_worker = _state.in_worker, True
    try:
        with serial_blas():
            yield
    finally:
        _state.in_worker = before


@cache
def _core_count() -> int:
    from joblib import cpu_count  # respects affinity and container quotas

    return int(cpu_count())


def thread_count() -> int:
    """Return the threads to use here: `SURVWEIGHT_THREADS`, else all cores; 1 in a worker."""
    if _state.in_worker:
        return 1
    setting = os.environ.get("SURVWEIGHT_THREADS", "")
    return max(int(setting), 1) if setting.isdecimal() else _core_count()


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="survweight")


def _forget_threads() -> None:
    """Drop what a forked child inherits from threads that it does not have."""
    _pool.cache_clear()
    _blas.lock, _filters.lock = threading.Lock(), threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


def thread_map(
    function: Callable[[Item], Result], items: Iterable[Item], light: bool = False
) -> list[Result]:
    """Apply `function` to each item on the shared threads, and return the results in order.

    It pays for work that releases the GIL: kernels, BLAS and large NumPy operations. Ctrl-C
    cancels the items not yet started, so keep each one short. `light` work is too small to be
    worth a thread, and runs on this one.
    """
    work = list(items)
    threads = thread_count()
    if light or threads == 1 or len(work) < 2:
        return [function(item) for item in work]

    with serial_blas():
        return list(_pool(threads).map(partial(_in_worker, function), work))


def job_map(
    function: Callable[..., Result],
    tasks: list[tuple[Any, ...]],
    n_jobs: int | None,
    label: str,
    progress: bool,
    light: bool = False,
) -> list[Result]:
    """Call `function` with each tuple of arguments through joblib, and return results in order.

    It uses threads unless ``joblib.parallel_config`` chooses another back end, such as Dask.
    `light` tasks run mostly in the interpreter, so by default they get one thread.
    """
    import joblib

    if n_jobs is not None:
        check_integer("n_jobs, unless -1 for all cores,", 1 if n_jobs == -1 else n_jobs, 1)
    if _state.in_worker:
        return [function(*task) for task in tasks]
    backend, configured = joblib.parallel.get_active_backend()
    workers = joblib.Parallel(
        n_jobs or configured or (1 if light else thread_count()),
        prefer="threads",
        return_as="generator" if backend.supports_return_generator else "list",
    )
    results = []
    with restored_warning_filters(), progress_bar(label, len(tasks), progress) as bar:
        for result in workers(joblib.delayed(_in_worker)(function, *task) for task in tasks):
            results.append(result)
            bar.update()
    return results


def _in_worker(function: Callable[..., Result], *arguments: Any) -> Result:
    with as_worker():
        return function(*arguments)


def row_blocks(rows: int, size: int) -> list[slice]:
    """Split `rows` into slices of at most `size`, whatever the number of threads."""
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


@cache
def _tqdm() -> Any:
    # Without ipywidgets tqdm warns, then draws a text bar.
    with restored_warning_filters(), warnings.catch_warnings(action="ignore"):
        from tqdm.auto import tqdm
    return tqdm


def progress_bar(label: str, total: int | None, show: bool = True) -> Any:
    """Return a tqdm bar that appears only once the job has proved long, and not in a worker."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    shown = show and watched and not _state.in_worker and "TQDM_DISABLE" not in os.environ
    return _tqdm()(
        desc=label, total=total, delay=_PROGRESS_DELAY_SECONDS, leave=False, disable=not shown
    )
