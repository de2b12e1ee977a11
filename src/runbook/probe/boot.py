"""Run an unmodified training script as `python SCRIPT ARGS` would, and record what it does."""

import contextlib
import faulthandler
import filecmp
import io
import os
import signal
import socket
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from . import gpus, recorder, restarts
from .journal import Journal, describe
from .sources import Sources
from .threads import watch_the_exit
from .watcher import Watcher


class RankInfo(NamedTuple):
    rank: int
    world_size: int
    node: int
    local_rank: int


def main() -> None:
    """Under the node runner, which has made the folder and keeps what the rank prints."""
    evidence, rank = Path(os.environ["RUNBOOK_EVIDENCE"]), int(os.environ["RANK"])
    script, *args = script_first(sys.argv[1:])
    evidence = restarts.folder_for_this_start(evidence, Path(script))
    _capture_output(evidence / "logs" / f"rank{rank}.log")
    gpus.confine_to_node()
    info = RankInfo(
        rank, *(int(os.environ[n]) for n in ("WORLD_SIZE", "RUNBOOK_NODE", "LOCAL_RANK"))
    )
    users_own = "RUNBOOK_ORIGINAL" in os.environ  # a lab's lesson quotes only its script
    observe([_original(script), *args], evidence, info, keep_sources=users_own)


def observe(
    argv: list[str],
    evidence: Path,
    info: RankInfo,
    on_poll: Callable[[Watcher], None] | None = None,
    keep_sources: bool = True,
) -> None:
    name = f"rank{info.rank}"
    _capture_last_stack(evidence / "stacks" / f"{name}.txt")
    recorder.switch_on()
    # NCCL's watchdog adds the rank. By default, all runs overwrite each other's dumps in ~/.cache.
    os.environ.setdefault("TORCH_FR_DUMP_TEMP_FILE", str(evidence / "dumps" / "nccl_trace_rank_"))

    on_stack = Sources(evidence / "job", argv[0]).keep if keep_sources else None
    journal = Journal(evidence / "events" / f"{name}.jsonl", on_stack)
    journal.write(
        "start",
        pid=os.getpid(),
        host=socket.gethostname(),
        node=info.node,
        local_rank=info.local_rank,
        world_size=info.world_size,
        script=argv[0],
    )
    watcher = Watcher(journal, evidence, name, on_poll)
    watcher.start()
    code = _run_script(argv, journal)
    watcher.finish(succeeded=code == 0)
    journal.write("exit", code=code)
    if code:  # under `elastic_launch` a good rank must return, or its agent waits for ever
        sys.exit(code)
    watch_the_exit(journal, watcher.stall_s)


def _original(copy: str) -> str:
    """A user's script runs where it lies, from the user's folder, on a node that can see it."""
    if original := os.environ.get("RUNBOOK_ORIGINAL"):
        with contextlib.suppress(OSError):
            if filecmp.cmp(copy, original, shallow=False):
                shipped = Path.cwd()
                os.chdir(os.environ["RUNBOOK_ORIGINAL_FOLDER"])
                sys.path.append(str(shipped))  # for the guards
                return original
    return copy


def script_first(argv: list[str]) -> list[str]:
    """DeepSpeed's launcher puts `--local_rank=N` straight after what it takes for the script."""
    return [argv[1], argv[0], *argv[2:]] if argv[0].startswith("--local_rank=") else argv


def _append_to(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)


class LossyFile(io.FileIO):
    """Drops what a full disk refuses, so that no `print` of the script fails for our log."""

    def write(self, data: Any) -> int:
        with contextlib.suppress(OSError):
            super().write(data)
        return len(data)


def _capture_output(path: Path) -> None:
    """Redirect the descriptors, not `sys.stdout`: gloo and NCCL write from C++."""
    log = _append_to(path)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        stream, lossy = getattr(sys, name), LossyFile(descriptor, "w", closefd=False)
        setattr(
            sys, name, io.TextIOWrapper(lossy, stream.encoding, stream.errors, write_through=True)
        )


def _capture_last_stack(path: Path) -> None:
    """An abort or a SIGTERM raises no exception, so only a signal handler sees where it hit."""
    stacks = _append_to(path)
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGTERM, stacks, chain=True)
    # The end of a forked child, such as a DataLoader's worker, is not the end of the rank.
    os.register_at_fork(after_in_child=faulthandler.disable)
    os.register_at_fork(after_in_child=lambda: faulthandler.unregister(signal.SIGTERM))


def _run_script(argv: list[str], journal: Journal) -> int:
    script = argv[0]
    sys.argv = argv
    sys.path[0] = str(Path(script).resolve().parent)
    # Not runpy, which frees the script's globals as it returns: gloo's destructor can deadlock
    # on the GIL when that follows a collective closely.
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = script
    try:
        exec(compile(Path(script).read_bytes(), script, "exec"), vars(module))
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename != script:
            trace = trace.tb_next
        stack = describe(traceback.walk_tb(trace))
        journal.write("error", type=type(error).__name__, message=str(error), stack=stack)
        # torch replaces this hook with the one that prefixes each line with [rankN].
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return 1
    return 0
