"""Keeps Ctrl-C from leaving half a step behind."""

import _signal  # type: ignore[import-not-found]  # `signal` spends 10 µs on making enums of handlers
import ctypes
import sys
import threading
from types import FrameType
from typing import Any

_sigaction = None if sys.platform == "win32" else ctypes.PyDLL(None).sigaction
_Action = ctypes.c_char * 256  # more than any system's struct sigaction


def _set_handler(handler: Any, action: Any) -> None:
    """Python would also replace a handler that was set from C, such as faulthandler's, and its flags."""
    _signal.signal(_signal.SIGINT, handler)
    if _sigaction:
        _sigaction(_signal.SIGINT, action, None)


class DeferredInterrupts:
    """In this context, the first Ctrl-C takes effect at the end, and a second one at once."""

    def __enter__(self) -> None:
        self._handler = _signal.getsignal(_signal.SIGINT)
        self._waiting: list[FrameType | None] = []
        self._action = None
        if callable(self._handler) and threading.get_ident() == threading.main_thread().ident:
            self._action = _Action()
            if _sigaction:
                _sigaction(_signal.SIGINT, None, self._action)
            _set_handler(self._defer, self._action)

    def _defer(self, number: int, frame: FrameType | None) -> None:
        if self._waiting:
            self._handler(number, self._waiting.pop())
        else:
            self._waiting.append(frame)

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._action is not None:
            _set_handler(self._handler, self._action)
        if self._waiting and error is None:
            self._handler(_signal.SIGINT, self._waiting[0])
