"""Delays SIGTERM and Ctrl-C until training reaches a point at which it can be saved.

A cluster sends SIGTERM shortly before it ends a job. A delayed signal is never dropped: it goes to
the handler that was installed before training began, or else ends the process as usual.
"""

import contextlib
import ctypes
import inspect
import itertools
import os
import signal
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import jax

# JAX's preemption service needs a number that grows by one with each poll.
_POLL_NUMBERS = itertools.count(1)


class DelayedSignals:
    """A context manager that catches signals, and delivers any that are left when its block ends.

    Python only lets the main thread catch signals, so in any other thread this does nothing.

    Args:
        delays_sigterm: Whether SIGTERM waits for `deliver`.
        delays_interrupt: Whether Ctrl-C does. Otherwise it only waits within `uninterrupted`. A
            second Ctrl-C never waits.
    """

    def __init__(self, *, delays_sigterm: bool, delays_interrupt: bool) -> None:
        self._delays_sigterm, self._delays_interrupt = delays_sigterm, delays_interrupt
        self._previous: dict[int, Any] = {}  # The earlier handler of each signal that is caught.
        self._pending, self._pid = set[int](), os.getpid()
        self._jax_handler: int | None = None  # The address of a C function.

    def __enter__(self) -> "DelayedSignals":
        if threading.current_thread() is not threading.main_thread():
            return self
        if callable(signal.getsignal(signal.SIGINT)):
            self._catch(signal.SIGINT)
        # None stands for the handler of a program that embeds Python, which cannot be called.
        if self._delays_sigterm and signal.getsignal(signal.SIGTERM) not in (signal.SIG_IGN, None):
            if _jax_catches_sigterm():
                self._jax_handler = _get_c_handler(signal.SIGTERM)
            self._catch(signal.SIGTERM)
        return self

    def _catch(self, number: int) -> None:
        self._previous[number] = signal.getsignal(number)
        signal.signal(number, self._receive)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A forked worker of a data loader has inherited this handler.
            signal.signal(number, self._previous[number])
            signal.raise_signal(number)
        elif number == signal.SIGINT and (number in self._pending or not self._delays_interrupt):
            self.deliver({number})
        else:
            self._pending.add(number)

    def poll(self) -> set[int]:
        """Returns the signals that wait to be delivered in this process."""
        if self._jax_handler is not None:
            from jax.experimental import multihost_utils

            # JAX has kept any SIGTERM that came before this block, as while the data was loading.
            if multihost_utils.reached_preemption_sync_point(next(_POLL_NUMBERS)):
                self._pending.add(signal.SIGTERM)
        return set(self._pending)

    def deliver(self, numbers: set[int]) -> None:
        """Passes signals to their earlier handlers, even if another process received them."""
        for number in sorted(numbers & self._previous.keys(), reverse=True):  # SIGTERM is first.
            if self._previous[number] == signal.SIG_DFL:
                # `__exit__` ends the process, once the checkpoint's lock has been released.
                self._pending.add(number)
                raise SystemExit(128 + number)
            self._pending.discard(number)
            self._previous[number](number, inspect.currentframe())

    @contextlib.contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """Delays Ctrl-C until the block ends."""
        was_delayed, self._delays_interrupt = self._delays_interrupt, True
        try:
            yield
        finally:
            self._delays_interrupt = was_delayed
        if self._pending and not was_delayed:
            self.deliver(self._pending & {signal.SIGINT})

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        for number, handler in self._previous.items():
            if signal.getsignal(number) == self._receive:  # A callback may have installed another.
                signal.signal(number, handler)
                if number == signal.SIGTERM and self._jax_handler is not None:
                    _set_c_handler(number, self._jax_handler)
        if signal.SIGTERM in self._pending and self._previous[signal.SIGTERM] == signal.SIG_DFL:
            if isinstance(error, Exception):  # Such as a full disk, which must not go unseen.
                traceback.print_exception(error)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)  # A container's first process survives this.
        self.deliver(self._pending)


def _jax_catches_sigterm() -> bool:
    """Returns whether `jax.distributed` has installed a handler, which `signal` cannot see."""
    is_enabled = jax.config.values["jax_enable_preemption_service"]
    return bool(is_enabled and jax.distributed.is_initialized())


def _get_c_handler(number: int) -> int | None:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)
    address: int | None = prototype(("PyOS_getsig", ctypes.pythonapi))(number)
    return address


def _set_c_handler(number: int, address: int) -> None:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
    prototype(("PyOS_setsig", ctypes.pythonapi))(number, address)
