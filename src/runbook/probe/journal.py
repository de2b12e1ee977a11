"""One rank's events, as JSON Lines."""

import contextlib
import json
import logging
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType
from typing import Any

# A script reports by logging a dict here. Without the probe nobody listens, and it still runs.
EVIDENCE_LOGGER = "runbook.evidence"
# Readers rely on the fields of these, so a script's event of the same name is renamed.
PROBES_KINDS = {
    *("start", "joined", "collectives", "wait", "resume", "stall"),
    *("gpu_memory", "no_recorder", "error", "exit", "groups", "backward", "worker"),
}

Stack = list[tuple[str, int, str]]


class Journal(logging.Handler):
    def __init__(self, path: Path, on_stack: Callable[[Stack], None] | None = None) -> None:
        super().__init__()
        self._on_stack = on_stack
        # Unbuffered, because a rank may abort with no warning.
        self._file = path.open("ab", buffering=0)
        logger = logging.getLogger(EVIDENCE_LOGGER)
        logger.setLevel(logging.DEBUG)
        logger.propagate = False
        logger.addHandler(self)

    def write(self, kind: str, /, **fields: Any) -> None:
        event = {"time": time.time(), "kind": kind, **fields}
        with contextlib.suppress(OSError):  # a full disk must not end the job
            self._file.write(json.dumps(event, default=str).encode() + b"\n")
        if kind in PROBES_KINDS:
            raised_at = (fields.get("handling") or {}).get("stack", ())
            self.saw([*fields.get("stack", ()), *fields.get("issued_at", ()), *raised_at])

    def saw(self, stack: Stack) -> None:
        """Tell of a stack that a report may quote."""
        if self._on_stack:
            self._on_stack(stack)

    def emit(self, record: logging.LogRecord) -> None:
        """Record a script's event. Whatever it holds, nothing is raised in the script."""
        if not isinstance(record.msg, dict):
            return
        fields = {str(name): value for name, value in record.msg.items() if name != "time"}
        kind = str(fields.pop("kind", "event"))
        kind = f"script_{kind}" if kind in PROBES_KINDS else kind
        try:
            self.write(kind, **fields)
        except Exception as error:  # a circular value, a key that is a tuple, a `str` that raises
            self.write("unreadable_event", of=kind, reason=repr(error))


def describe(frames: Iterable[tuple[FrameType, int | None]]) -> Stack:
    """File, line and function of each frame. Reads no source, so it is cheap in a hang."""
    # A running frame can be between two lines, and then has None.
    return [(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in frames]


def stack_of(innermost: FrameType | None) -> Stack:
    return describe(traceback.walk_stack(innermost))[::-1] if innermost else []
