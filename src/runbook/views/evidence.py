"""A run's evidence as tables and text: logs, waits, files and the patch."""

import difflib
import re
from collections import Counter
from pathlib import Path

from runbook.errors import BadInput
from runbook.runs import Rank, Run
from runbook.runs.collectives import by_number
from runbook.text import decode
from runbook.views.outputs import Output, code, folded, patch, preformatted, table
from runbook.views.positions import script_line

# What gloo and c10 put before a message: "[pair.cc:9] ", "[rank0]:[E101 0:0:1.0 Utils.cpp:9] ".
SOURCE_FILE = re.compile(r"(\[rank\d+]:)?\[[^][]+\.(cc|cpp):\d+] ")


def log(run: Run, rank: int | None = None, lines: int = 4) -> Output:
    """The lines in which a rank says why it ended; by default, those of the first to fail."""
    if rank is None:
        rank = _first_to_fail(run).number
    if rank not in range(len(run.ranks)):
        raise BadInput(f"There is no rank {rank}. This run has 0 to {len(run.ranks) - 1}.")
    excerpt = _last_words(run.ranks[rank], lines)
    return preformatted("\n".join(excerpt) or f"Rank {rank} printed nothing.")


def _first_to_fail(run: Run) -> Rank:
    """A timeout closes connections, and the peers' errors can be recorded just before its own."""
    return min(run.ranks, key=lambda rank: (rank.ending == "peer left", rank.failed_at or run.now))


def _last_words(rank: Rank, count: int) -> list[str]:
    """Not simply the log's end: NCCL adds C++ frames after a timeout, and warnings at exit."""
    lines = rank.log.splitlines()
    if raised := rank.last("error").get("message", "").strip():
        last = raised.splitlines()[-1]
        end = max((at + 1 for at, line in enumerate(lines) if last in line), default=len(lines))
        return lines[:end][-count:]
    if rank.message in lines:
        return lines[lines.index(rank.message) :][:count]
    return lines[-count:]


def logs(run: Run) -> Output:
    """Every log, each folded under its last error."""
    shown = Output("", "")
    messages = {f"rank {rank.number}": rank.message for rank in run.ranks if not rank.last("error")}
    for name, text in _logs(run).items():
        errors = re.findall(r"\w+(?:Error|Exception): \S.*|failed \(exitcode.*?(?= \(pid)", text)
        last = messages.get(name) or next(reversed(errors), "no error" if text else "empty")
        shown += folded(f"{name}: {SOURCE_FILE.sub('', last)[:110]}", preformatted(text))
    return shown


def _logs(run: Run) -> dict[str, str]:
    launchers = {f"node {node}": run.node_log(node) for node in range(len(run.slots))}
    return launchers | {f"rank {rank.number}": rank.log for rank in run.ranks}


def grep(run: Run, pattern: str) -> Output:
    """The lines that match a regular expression, in the launchers' logs and then the ranks'."""
    lines = ((name, line) for name, text in _logs(run).items() for line in text.splitlines())
    found = [f"{name}: {line}" for name, line in lines if re.search(pattern, line)]
    return preformatted("\n".join(found) or f"No line of any log matches {pattern!r}.")


def waits(run: Run) -> Output:
    """Who was waiting in which collective, and on which line, when the first one timed out."""
    return table(
        {
            "rank": rank.number,
            "steps done": rank.steps_done,
            "waiting in": rank.stuck and rank.stuck.op,
            "group": rank.stuck and rank.stuck.group,
            "call #": rank.stuck and rank.stuck.seq,
            "waited": rank.stuck and f"{rank.stuck.seconds:.1f} s",
            "line": script_line(run, rank),
            "end": run.ranks[rank.number].ending,
        }
        for rank in run.at_first_timeout.ranks
    )


def calls(run: Run, rows: int = 4) -> Output:
    """What each rank issued under each call number: up to the first mismatch, or the last few."""
    issued = by_number({rank.number: rank.issued for rank in run.ranks})
    shown = []
    for (group, seq), by_rank in issued.items():
        ops = {f"rank {n}": by_rank[n].op if n in by_rank else "" for n in range(len(run.ranks))}
        differs = by_rank == run.mismatch
        note = _odd_call(run) if differs else "" if all(ops.values()) else "not all came"
        shown.append({"group": group, "call #": seq, **ops, "": note})
        if differs:
            break
    return table(shown[-rows:], if_empty=run.recorder_problem or "No collective was recorded.")


def _odd_call(run: Run) -> str:
    """Under NCCL the odd call may have ended, and then no wait shows its line."""
    counts = Counter(call.op for call in run.mismatch.values())
    rank, odd = min(run.mismatch.items(), key=lambda each: counts[each[1].op])
    lines = [frame.line for frame in odd.stack if frame.file == run.script]
    return f"they differ: rank {rank}'s is from line {lines[-1]}" if lines else "they differ"


def time_to_error(*runs: Run) -> Output:
    """How long each job took to say that something was wrong, and what it said."""

    def row(run: Run) -> dict[str, object]:
        first = _first_to_fail(run)
        if not (first.message and first.failed_at):
            silent = "none: every rank exited 0" if run.finished else "none: a signal ended it"
            return {"script": run.name, "first error after": "", "its words": silent}
        began = max(rank.last("start").get("time", 0) for rank in run.ranks)
        return {
            "script": run.name,
            "first error after": f"{first.failed_at - began:.1f} s",
            "its words": SOURCE_FILE.sub("", first.message)[:200],
        }

    return table(map(row, runs))


def files(run: Run, pattern: str = "*") -> Output:
    """What the job wrote, on all nodes together."""
    found = {name: path for name, path in run.outputs().items() if path.match(pattern)}
    rows = ({"file": name, "bytes": f"{path.stat().st_size:,}"} for name, path in found.items())
    which = "file" if pattern == "*" else pattern
    return table(rows, if_empty=f"The job wrote no {which} on any node.")


def processes(run: Run) -> Output:
    """Each process during training, and whether it imported the counted package itself."""
    imported = Counter((each.node, each.pid) for each in run.imports)
    return table(
        {
            "node": process.node,
            "pid": process.pid,
            "role": process.role,
            "of rank": process.rank,
            "imports": imported[process.node, process.pid],
            "PSS, MiB": f"{process.pss_mib:,}",
            "private, MiB": f"{process.private_mib:,}",
        }
        for process in sorted(run.in_training.processes, key=lambda p: (p.node, p.rank or 0, p.pid))
    )


def source(script: Path) -> Output:
    return code("\n".join(_lines(script)), "bash" if script.suffix == ".sh" else "python")


def diff(before: Path, after: Path) -> Output:
    changes = difflib.unified_diff(_lines(before), _lines(after), before.name, after.name)
    return patch([line.rstrip("\n") for line in changes] or ["The two scripts are the same."])


def _lines(script: Path) -> list[str]:
    try:
        return decode(script.read_bytes()).splitlines()
    except OSError as error:
        raise BadInput(f"Cannot read {script}: {error.strerror}.") from None
