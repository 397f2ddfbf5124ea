"""Gradient checkpointing runs a layer again in the backward pass, where it must have the edits of its first run."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from torch.utils.module_tracker import ModuleTracker

from .scope import PINNED, statements

T = TypeVar("T")
_CHECKPOINT = "_gradient_checkpointing_func"  # transformers keeps it on each layer, and offers no way to wrap it.
_MADE: ContextVar[dict[object, Any] | None] = ContextVar("made", default=None)
_tracker = ModuleTracker()


class TemporaryHook:
    """A hook that stays for as long as its `with` statement, or a layer that runs again, needs it."""

    def __init__(self, attach: Callable[[], RemovableHandle]) -> None:
        self._attach, self._users, self._lock = attach, 0, threading.Lock()

    @contextmanager
    def attached(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._handle = self._attach()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._handle.remove()


def pin_checkpoints(model: nn.Module, _: object) -> None:
    """A forward pre-hook, since checkpointing may be switched on at any time."""
    if model.training and not torch.compiler.is_compiling():
        for module in model.modules():
            checkpoint = vars(module).get(_CHECKPOINT)
            if checkpoint and getattr(checkpoint, "func", None) is not _pinned:
                vars(module)[_CHECKPOINT] = partial(_pinned, checkpoint)


def once(key: object, make: Callable[[], T]) -> T:
    """What `make` gave in this layer's first run."""
    if (made := _MADE.get()) is None:
        return make()
    if key not in made:
        made[key] = make()
    result: T = made[key]
    return result


def refuse_unpinned_rerun() -> None:
    if PINNED.get() is None and _tracker.is_bw:
        raise RuntimeError(
            "torch.utils.checkpoint would run an edited or recorded layer again without knowing its edits; "
            "use the model's activation_checkpointing_enable()"
        )


def _pinned(checkpoint: Callable[..., Any], layer: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    if torch.compiler.is_compiling():
        return checkpoint(layer, *given, **named)
    context, applying = copy_context(), statements()
    context.run(PINNED.set, applying)
    context.run(_MADE.set, {})

    def run(*given: Any, **named: Any) -> Any:
        with ExitStack() as hooks:
            for statement in applying:
                if isinstance(statement.item, TemporaryHook):
                    hooks.enter_context(statement.item.attached())
            return context.copy().run(layer, *given, **named)

    return checkpoint(run, *given, **named)
