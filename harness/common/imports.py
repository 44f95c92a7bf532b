"""Makes importing cheaper: without the garbage collector, and transformers without torch."""

import contextlib
import gc
import sys
from collections.abc import Iterator

_needs_no_torch = False


@contextlib.contextmanager
def uncollected(*, freeze: bool = False) -> Iterator[None]:
    """Pauses the garbage collector, which would scan the new modules' objects again and again.

    With `freeze` it never looks at the objects made so far. That is for a process that is harness's alone.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if freeze:
            gc.freeze()
        if was_enabled:
            gc.enable()


def do_without_torch() -> None:
    """Declares that this process uses transformers only for text. It could not load a model with it afterwards."""
    global _needs_no_torch
    _needs_no_torch = True


@contextlib.contextmanager
def of_transformers() -> Iterator[None]:
    """Surrounds an import from transformers. After `do_without_torch` it hides torch, which takes 2 s and 200 MiB."""
    with contextlib.ExitStack() as stack:
        if "transformers" not in sys.modules:
            stack.enter_context(uncollected())
        if _needs_no_torch and "torch" not in sys.modules:
            sys.modules["torch"] = None  # type: ignore[assignment]  # Python's way to say that a module is absent.
            stack.callback(sys.modules.pop, "torch", None)
        yield
