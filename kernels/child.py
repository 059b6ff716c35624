"""An object that lives in a process of its own, where a crash or a hang costs one call."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, Self

from search_spaces.errors import GatetuneError

START_TIMEOUT_S = 300.0

_STARTING = threading.Lock()


class KernelError(GatetuneError):
    """The worker died or stopped answering."""

    def __init__(self, status: Literal["crashed", "hung"], detail: str) -> None:
        super().__init__(f"the kernels {status}: {detail}; run `gatetune doctor`, then the same command again")
        self.status = status
        self.detail = detail


class Child:
    """Forwards calls to what `make` returns in a child process, and starts a new child after a failure."""

    def __init__(self, make: Callable[[], object], timeout_s: float) -> None:
        self._make = make
        self._timeout_s = timeout_s
        self._child: tuple[BaseProcess, Connection] | None = None
        self._folder = tempfile.TemporaryDirectory(prefix="gatetune-")
        self._log = Path(self._folder.name) / "worker.log"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._folder.cleanup()

    def call(self, method: str, *arguments: object) -> Any:
        process, pipe = self._child or self._start()
        with suppress(OSError):  # The child may have died since its last answer; reading says how.
            pipe.send((method, arguments))
        return self._answer(process, pipe, self._timeout_s)

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(self._make, theirs, self._log), daemon=True)
        # Python would run the caller's script again in the child, which starts another tune unless it is guarded.
        with _STARTING:
            script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
            try:
                process.start()
            finally:
                sys.modules["__main__"] = script
        theirs.close()
        self._child = process, ours
        try:
            self._answer(process, ours, START_TIMEOUT_S)
        except KernelError as error:
            # No arm is to blame, so this must end the tune and not one trial.
            raise GatetuneError(f"the device could not be opened: {error.detail}; run `gatetune doctor`") from None
        return process, ours

    def _answer(self, process: BaseProcess, pipe: Connection, timeout_s: float) -> Any:
        try:
            if not pipe.poll(timeout_s):
                self._stop()
                raise KernelError("hung", f"no answer in {timeout_s:g} s")
            outcome, value = pipe.recv()
        except (EOFError, OSError):
            process.join(5)
            outcome, value = "crashed", f"exit status {process.exitcode}{self._last_words()}"
        if outcome == "done":
            return value
        self._stop()
        raise value if outcome == "refused" else KernelError("crashed", value)

    def _last_words(self) -> str:
        lines = self._log.read_text(errors="replace").splitlines() if self._log.exists() else []
        telling = [line for line in lines if any(word in line.lower() for word in ("error", "assert", "gatetune "))]
        return "".join(f", {line.strip()[-200:]}" for line in telling[:1] or lines[-1:])

    def _stop(self) -> None:
        if self._child:
            process, pipe = self._child
            self._child = None
            process.kill()
            process.join(30)
            pipe.close()


def _serve(make: Callable[[], object], pipe: Connection, log: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.disable()
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        served = make()
        pipe.send(("done", None))
        while True:
            method, arguments = pipe.recv()
            pipe.send(("done", getattr(served, method)(*arguments)))
    except GatetuneError as error:
        pipe.send(("refused", error))
    except Exception as error:  # A kernel's fault can surface as any error of its driver's bindings.
        pipe.send(("crashed", " ".join(f"{type(error).__name__}: {error}".split())[:500]))


def _exit_with_parent() -> None:
    """Leave no worker behind, even when the parent is killed while a kernel hangs."""
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)
