"""The daemon's hot loops: Python functions that numba compiles, and that then run without it.

A wheel carries their machine code, which depends on no version of numba, numpy or Python. What is
not there, as after an edit, is compiled at its first call and kept.
"""

import logging
import threading
from collections.abc import Callable
from functools import cached_property, update_wrapper
from typing import Any

import numpy as np

from kvd.system.native import cache, fingerprint, loader, signature

log = logging.getLogger(__name__)

# Compiled code widens what it reads from a table: numba makes a float of signed with unsigned.
i64: Callable[[Any], int] = np.int64  # type: ignore[assignment]

_lock = threading.Lock()
_warmed_up = threading.Event()


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run `function` as machine code for any processor. It has no GIL, and cannot allocate.

    Python passes it numbers, arrays and tuples of them, by position, and gets numbers back.
    """
    return _Compiled(function, loader.PROCESSORS[:1])


def tuned(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `compiled`, but with the widest vectors that this processor has."""
    return _Compiled(function, loader.PROCESSORS)


def end_warm_up() -> None:
    """From now on, a call that needs new machine code is logged as a fault of the warm-up."""
    _warmed_up.set()


class _Compiled:
    def __init__(self, function: Callable[..., Any], processors: list[str]) -> None:
        update_wrapper(self, function)
        fingerprint.note_source(function)
        self._function = function
        self._processors = processors
        self._codes: dict[signature.Kind, bytes] = {}
        self._entries: list[Callable[..., Any]] = []  # one for each mix of Python types so far

    def __call__(self, *arguments: Any) -> Any:
        for entry in self._entries:
            if (result := entry(*arguments)) is not NotImplemented:
                return result
        with _lock:
            if (kind := signature.kind_of(arguments)) not in self._codes:
                self._codes[kind] = self._machine_code(kind)
            entry = loader.load(self._codes[kind], signature.guards_of(arguments))
            self._entries.append(entry)
        return entry(*arguments)

    def _machine_code(self, kind: signature.Kind) -> bytes:
        title = f"{self._function.__module__}.{self._function.__name__}"
        if _warmed_up.is_set():
            log.warning("the warm-up left out %s; please report this: %.2000s", title, kind)
        digest = fingerprint.of(self._function, kind)
        names = {processor: f"{title}-{digest}-{processor}" for processor in self._processors}
        best = loader.best_of(self._processors)
        if code := cache.read(names[best]):
            return code
        log.info("compiling %s, which this installation has no machine code for", title)
        from kvd.system.native import compiler

        codes = compiler.machine_code(self._function, kind, self._processors)
        for processor, name in names.items():
            cache.write(name, codes[processor])
        return codes[best]

    @cached_property
    def _numba_type_(self) -> Any:
        """What numba sees when compiled code calls this."""
        from kvd.system.native import compiler

        return compiler.function_type(self._function)


class _Intrinsic:
    def __init__(self, define: Callable[..., Any]) -> None:
        fingerprint.note_source(define)
        self.__wrapped__ = define

    def __call__(self, *arguments: Any) -> Any:
        raise TypeError("only compiled code can call an intrinsic")

    @cached_property
    def _numba_type_(self) -> Any:
        from kvd.system.native import compiler

        return compiler.intrinsic_type(self.__wrapped__)


def intrinsic(define: Callable[..., Any]) -> Callable[..., Any]:
    """numba's `intrinsic`. `define` imports numba itself, so that only a compile loads that."""
    return _Intrinsic(define)


@intrinsic
def fence(typing_context: Any) -> Any:
    """A memory fence: no store moves across it, in the compiler or the processor."""
    from numba import types

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("acq_rel")

    return types.void(), generate
