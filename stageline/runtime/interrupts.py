"""Holding back Ctrl-C over a stretch that must not be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """A Ctrl-C that comes inside takes effect at the end."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield  # only the main thread is ever interrupted
        return
    caught: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: caught.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(signal.SIGINT, caught[0])


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number


@contextmanager
def one_interrupt() -> Iterator[None]:
    """The first Ctrl-C or SIGTERM inside raises `Interrupted`. Later ones are ignored, so that saving can finish."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    cause, raised = signal.SIGINT, False

    def interrupt(*_: object) -> None:
        nonlocal raised
        if not raised:
            raised = True
            raise Interrupted(cause)

    def terminate(*_: object) -> None:
        nonlocal cause
        cause = signal.SIGTERM
        signal.raise_signal(signal.SIGINT)  # which `interrupts_deferred` knows how to hold back

    before = {
        signal.SIGINT: signal.signal(signal.SIGINT, interrupt),
        signal.SIGTERM: signal.signal(signal.SIGTERM, terminate),
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
