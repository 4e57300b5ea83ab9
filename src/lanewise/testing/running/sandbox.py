"""An implementation in a child process, started again whenever it crashes or hangs."""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from importlib.machinery import PathFinder
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from lanewise.peers.base import Implementation, NotInstalled
from lanewise.system import processes
from lanewise.testing.running.trial import describe

_LOADING_SECONDS = 300.0
_GRACE_SECONDS = 2.0
_LAST_WORDS_BYTES = 300


class Loadable(Protocol):
    """What a child process loads for its jobs, as a `Choice` is."""

    def load(self) -> Any: ...


Source = Loadable | Implementation


class Died(Exception):
    """The child ended during a job. The message says how."""

    status: int | None = None


class Hung(Died):
    pass


class Sandbox:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._process: BaseProcess | None = None
        self._limit = 0.0
        self.slowest = 0.0
        """The seconds that the longest job so far took; 0 before the first."""

    def load(self, job: Callable[[Any], Any]) -> Any:
        """Runs a first job. Raises `NotInstalled` or `ValueError` if loading fails."""
        try:
            answer = self.run(_LOADING_SECONDS, job)
        except Died as error:
            raise ValueError(f"the implementation {error} while loading") from error
        self.slowest = 0.0
        return answer

    def run(self, seconds: float, job: Callable[..., Any], *arguments: Any) -> Any:
        self.submit(seconds, job, *arguments)
        return self.result()

    def submit(self, seconds: float, job: Callable[..., Any], *arguments: Any) -> None:
        """Starts `job(implementation, *arguments)`, which is killed after `seconds`."""
        self._limit = seconds
        self._patience = seconds + _GRACE_SECONDS
        if self._process is None or not self._process.is_alive():
            self._start()
            self._patience += _LOADING_SECONDS
        self._connection.send((seconds, job, arguments))

    def result(self) -> Any:
        assert self._process is not None
        try:
            if not self._connection.poll(self._patience):
                self.close()
                raise Hung(f"did not return within {self._limit:.3g} s")
            seconds, answer = self._connection.recv()
        except (EOFError, ConnectionError):
            raise self._autopsy(self._process) from None
        if isinstance(answer, BaseException):
            raise answer
        self.slowest = max(self.slowest, seconds)
        return answer

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._log.close()
            self._process = None

    def _start(self) -> None:
        self.close()
        source, method = self._source, self._start_method()
        context: Any = multiprocessing.get_context(method)
        if method == "forkserver":
            context.set_forkserver_preload([__name__, "ml_dtypes", type(source).__module__])
        sent = (
            _pickled(source) if isinstance(source, Implementation) and method != "fork" else source
        )
        self._log = tempfile.NamedTemporaryFile(prefix="lanewise-")  # noqa: SIM115
        self._connection, theirs = context.Pipe()
        process = context.Process(
            target=_serve, args=(sent, theirs, self._connection, self._log.name)
        )
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            if method == "fork":
                process.start()
            else:
                _start_bare(process)
        theirs.close()
        self._process = process

    def _start_method(self) -> str:
        if not processes.CAN_FORK:
            return "spawn"
        # Not every live function can be pickled, so its child is a fork of this process. Any other
        # comes from a clean server, which has no CUDA context and no threads to lose.
        return "fork" if isinstance(self._source, Implementation) else "forkserver"

    def _autopsy(self, process: BaseProcess) -> Died:
        process.join(_GRACE_SECONDS)
        status = process.exitcode or 0
        self._log.seek(max(0, os.fstat(self._log.fileno()).st_size - _LAST_WORDS_BYTES))
        printed = self._log.read().decode(errors="replace").strip().splitlines()
        self.close()
        if status == processes.TIMED_OUT:
            return Hung(f"did not return within {self._limit:.3g} s")
        how = processes.describe_exit(status)
        died = Died(f"{how} after printing: {printed[-1]}" if printed else how)
        died.status = status
        return died


def _pickled(implementation: Implementation) -> bytes:
    """A live function with all that it refers to, for a child that is not a fork."""
    import cloudpickle  # Linux does not need it.

    function = getattr(implementation, "function", None)
    module = sys.modules.get(getattr(function, "__module__", ""))
    # The child cannot import a file that was loaded by its path, as pytest may load a test.
    by_value = module is not None and not _is_on_path(module)
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(implementation))
    except (pickle.PicklingError, TypeError, ValueError) as error:
        raise ValueError(
            f"{implementation.name} cannot be sent to a child process ({error}); "
            "name it as 'file.py:name' instead"
        ) from error
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)


def _is_on_path(module: ModuleType) -> bool:
    package = module.__name__.partition(".")[0]
    return package in ("lanewise", *sys.stdlib_module_names) or bool(PathFinder.find_spec(package))


def _start_bare(process: BaseProcess) -> None:
    """Hides the caller's script, which multiprocessing would run again in the child."""
    script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        process.start()
    finally:
        sys.modules["__main__"] = script


def _serve(source: Source | bytes, connection: Any, parents_end: Any, log: str) -> None:
    parents_end.close()
    _isolate(log)
    loaded = _load(source)
    while True:
        try:
            seconds, job, arguments = connection.recv()
        except (EOFError, ConnectionError):
            return
        os.ftruncate(1, 0)
        started = time.perf_counter()
        with processes.time_limit(seconds):
            try:
                answer = loaded if isinstance(loaded, Exception) else job(loaded, *arguments)
            except (Exception, KeyboardInterrupt) as error:
                processes.exit_if_fault(error)
                answer = error
        connection.send((time.perf_counter() - started, answer))


def _isolate(log: str) -> None:
    """What it prints stays out of the report, and its crashes leave no dump."""
    descriptor = processes.append_to_temporary(log)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.stdout = sys.stderr = os.fdopen(
        descriptor, "w", buffering=1, encoding="utf-8", errors="backslashreplace"
    )
    faulthandler.disable()
    processes.crash_quietly()
    warnings.simplefilter("ignore")
    np.seterr(all="ignore")
    if "torch" in sys.modules:
        # OpenMP would wait for ever for the threads that a fork leaves behind.
        sys.modules["torch"].set_num_threads(1)


def _load(source: Source | bytes) -> Any:
    try:
        if isinstance(source, bytes):
            return pickle.loads(source)
        return source if isinstance(source, Implementation) else source.load()
    except NotInstalled as error:
        return error
    except (ValueError, OSError) as error:
        return ValueError(str(error))
    except BaseException as error:
        return ValueError(f"the implementation cannot be loaded: {describe(error)}")
