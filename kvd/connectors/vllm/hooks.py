"""Follows calls of vLLM's objects that its connector interface does not pass on."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any


def caller(kind: type) -> Any:
    """The nearest object of this class that has a method on the stack, or None.

    vLLM's worker and engine core make the connector, but give it no reference to themselves.
    """
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), kind):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


class Hooks:
    """Wraps methods of single objects, never of their classes, until it is closed."""

    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()

    def wrap(self, owner: Any, name: str, around: Callable) -> None:
        """Has `around(method, *args, **kwargs)` run in place of the method, if there is one."""
        if not hasattr(owner, name):
            return
        earlier = vars(owner).get(name)

        @functools.wraps(getattr(owner, name))
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # Looked up late, since RL frameworks patch vLLM's classes.
            method = earlier or functools.partial(getattr(type(owner), name), owner)
            return around(method, *args, **kwargs)

        self.put(owner, name, wrapper)

    def put(self, owner: Any, name: str, value: Any) -> None:
        attributes = vars(owner)
        if name in attributes:
            self._undo.callback(attributes.update, {name: attributes[name]})
        else:
            self._undo.callback(attributes.pop, name, None)
        attributes[name] = value

    def close(self) -> None:
        self._undo.close()
