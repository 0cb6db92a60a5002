"""Ending a command in good order on SIGTERM."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Terminated(KeyboardInterrupt):
    """SIGTERM, which ends a command as Ctrl-C does."""


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into an exception, so that partial files are removed."""

    def terminate(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second one would interrupt the removal
        raise Terminated

    def send_again(dropped: "sys.UnraisableHookArgs") -> None:
        """Python drops an exception that is raised while a generator or an object is finalised."""
        if dropped.exc_type is not Terminated:
            previous_hook(dropped)
            return
        signal.signal(signal.SIGTERM, terminate)
        timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGTERM))
        timers.append(timer)
        timer.start()

    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield
        return
    timers: list[threading.Timer] = []
    previous, previous_hook = signal.signal(signal.SIGTERM, terminate), sys.unraisablehook
    sys.unraisablehook = send_again
    try:
        yield
    finally:
        for timer in timers:
            timer.cancel()
        sys.unraisablehook = previous_hook
        signal.signal(signal.SIGTERM, previous)
