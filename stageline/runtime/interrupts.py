"""Holding back Ctrl-C over a stretch that must not be left half done."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """A Ctrl-C that comes inside takes effect at the end. So does a child's death, on which a DataLoader raises."""
    if threading.current_thread() is not threading.main_thread():
        yield  # only the main thread is ever interrupted
        return
    handlers = {number: x for number in (signal.SIGINT, signal.SIGCHLD) if callable(x := signal.getsignal(number))}
    caught: dict[int, FrameType | None] = {}
    for number in handlers:
        signal.signal(number, caught.setdefault)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in (number for number in handlers if number in caught):
            handlers[number](number, caught[number])


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, SIGTERM or SIGHUP."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number


@contextmanager
def one_interrupt() -> Iterator[None]:
    """The first Ctrl-C, SIGTERM or SIGHUP inside raises `Interrupted`. Later ones must not stop the saving."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    cause, raised, process = int(signal.SIGINT), False, os.getpid()

    def interrupt(*_: object) -> None:
        nonlocal raised
        if not raised or not sys.exception():  # Python drops what is raised in a finalizer
            raised = True
            raise Interrupted(cause)

    def terminate(number: int, _: object) -> None:
        nonlocal cause
        if os.getpid() != process:  # a forked child has inherited this handler
            _die_of(number)
        cause = number
        signal.raise_signal(signal.SIGINT)  # which `interrupts_deferred` knows how to hold back

    before = {signal.SIGINT: signal.signal(signal.SIGINT, interrupt)}
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            before[number] = signal.signal(number, terminate)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def cleaning_up_first() -> Iterator[None]:
    """As `one_interrupt`, for a library's call. SIGTERM still ends the process, and the program's own handlers stay."""
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    if any(callable(handler) and handler is not signal.default_int_handler for handler in handlers):
        yield
        return
    try:
        with one_interrupt():
            yield
    except Interrupted as interrupt:
        if interrupt.number != signal.SIGINT:
            _die_of(interrupt.number)
        raise


def _die_of(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
