"""Does one run of a study in a process of its own, which gives back all its memory and its devices when it ends."""

import multiprocessing
import sqlite3
from multiprocessing.connection import Connection
from pathlib import Path

from harness.errors import FaultError, InputError
from harness.spec import Spec


def _work(spec: Spec, out: Path, workspace_root: Path, sender: Connection) -> None:
    from harness import pipeline

    try:
        pipeline.run(spec, out, workspace_root)
    except InputError as error:
        sender.send(InputError(str(error)))
    except (FaultError, OSError, sqlite3.Error) as error:
        sender.send(FaultError(str(error)))
    except KeyboardInterrupt:
        pass  # The study says so.
    else:
        sender.send(None)


def run(spec: Spec, out: Path, workspace_root: Path) -> InputError | FaultError | None:
    """Returns what stopped the run, if anything did."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(spec, out, workspace_root, sender))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        process.join()
        return FaultError(f"Its process ended with status {process.exitcode}; -9 often means that memory ran out.")
    except KeyboardInterrupt:
        process.terminate()
        raise
    finally:
        process.join()
        receiver.close()
