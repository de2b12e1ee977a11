"""Where a run's ranks are. Ranks that do the same share a position, and the odd ones come first."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import PurePath

from runbook.diagnosis import own_code, stacks
from runbook.diagnosis.result import name_ranks
from runbook.diagnosis.wait_graph import cycles
from runbook.runs import Rank, Run
from runbook.runs.stacks import Stack

# Phases worth naming when the script's own line, such as `trainer.train()`, hides them.
PHASES = ("save_checkpoint", "load_checkpoint", "forward", "backward", "evaluate")
MOST_POSITIONS = 12


@dataclass(frozen=True)
class Position:
    """Ranks that do the same thing on the same line, each in its own process group."""

    ranks: list[int]
    doing: str
    script_line: str
    details: list[str]  # of the first rank, since busy ranks differ there from moment to moment
    awaited: frozenset[int]  # by any of them
    distance: int  # how many waits lie between these ranks and those at which all waits end

    @property
    def waits_for(self) -> str:
        if not self.awaited:
            return ""
        if self.awaited <= set(self.ranks):
            return "they wait for each other"
        return f"{'they wait' if self.ranks[1:] else 'it waits'} for {name_ranks(self.awaited)}"


def positions(run: Run, odd: Collection[int] = ()) -> list[Position]:
    """From where the waits end outwards, and then from the fewest ranks up.

    The `odd` ranks are kept apart from those that only look like them, and come first.
    """
    run, odd = run.before_stop, set(odd)
    job_stalled, distances = run.stalled, _distances(run.awaited)
    alike: dict[tuple[object, ...], list[Rank]] = defaultdict(list)
    for rank in run.ranks:
        wait = rank.stuck
        numbered = wait and not wait.is_transfer
        doing = (wait.op, numbered and wait.seq) if wait else _doing(run, [rank], job_stalled)
        line = (script_line(run, rank), stacks.phase(rank.stack))
        place = (rank.number in odd, distances.get(rank.number), line)
        alike[(doing, *place)].append(rank)

    def oddness(ranks: list[Rank]) -> tuple[object, ...]:
        first = ranks[0]
        distance = distances.get(first.number, len(run.ranks))
        return first.number not in odd, distance, bool(first.stuck), len(ranks)

    found = [
        Position(
            [rank.number for rank in ranks],
            _doing(run, ranks, job_stalled),
            script_line(run, ranks[0]),
            _details(run, ranks[0]),
            frozenset().union(*{run.awaited.get(rank.number, frozenset()) for rank in ranks}),
            distances.get(ranks[0].number, 0),
        )
        for ranks in sorted(alike.values(), key=oddness)
    ]
    return _at_most(found, MOST_POSITIONS)


def _distances(awaited: Mapping[int, frozenset[int]]) -> dict[int, int]:
    """0 for the ranks at which waits end: those that wait for nobody, or only for each other."""
    edges = {r: {o if o in awaited else -1 for o in others} for r, others in awaited.items()}
    nearest = {rank for cycle in cycles(edges) for rank in cycle}
    nearest |= {other for others in set(awaited.values()) for other in others} - awaited.keys()
    nearest |= {rank for rank, others in awaited.items() if not others}
    distances: dict[int, int] = {}
    for distance in range(len(awaited) + 1):
        distances |= dict.fromkeys(nearest, distance)
        nearest = {r for r in awaited.keys() - distances.keys() if awaited[r] & nearest}
    return distances


def _at_most(found: list[Position], count: int) -> list[Position]:
    if len(found) <= count:
        return found
    rest = found[count - 1 :]
    ranks = sorted(rank for position in rest for rank in position.ranks)
    awaited = frozenset().union(*(position.awaited for position in rest)).difference(ranks)
    others = Position(ranks, f"at {len(rest)} other places", "", [], awaited, rest[0].distance)
    return [*found[: count - 1], others]


def _doing(run: Run, ranks: list[Rank], job_stalled: bool) -> str:
    rank = ranks[0]
    if wait := rank.stuck:
        groups = {each.stuck.group for each in ranks if each.stuck}
        where = f"group {wait.group}" if len(groups) == 1 else f"each of {len(groups):,} groups"
        numbered = wait.seq and not wait.is_transfer
        return f"waiting in {wait.op} ({f'call {wait.seq} of ' if numbered else ''}{where})"
    if not run.cut_short(rank) and (not rank.events or rank.ended or not job_stalled):
        return rank.ending
    if rank.lingering_thread:
        return f"at the script's end, waiting for its thread {rank.lingering_thread}"
    if call := stacks.c10d_call(rank.stack):
        return f"in {call}"
    seen = rank.stall or rank.ended
    return "in no collective" if seen else "silent: stopped, or holding Python's lock"


def script_line(run: Run, rank: Rank) -> str:
    """The innermost line of the user's code that the rank is stuck on, or died on."""
    if not (frame := own_code.quotable(run, rank.stack)):
        return ""
    phase = next((f.function for f in reversed(rank.stack) if f.function in PHASES), "")
    hidden = phase not in run.source(frame) and phase != frame.function
    return own_code.quote(run, frame) + (f" > {phase}" if hidden else "")


def _details(run: Run, rank: Rank) -> list[str]:
    """The library call beneath that line, the script's line above it, and any stuck worker."""
    details = [_beneath(run, rank.stack)]
    if (frame := own_code.quotable(run, rank.stack)) and frame.file != run.script:
        callers = [frame for frame in rank.stack if frame.file == run.script]
        details += [f"called from {own_code.quote(run, caller)}" for caller in callers[-1:]]
    if error := rank.stuck and rank.stuck.handling:
        details.append(f"while it handles {error['type']}")
    for stack in [] if rank.stuck else rank.stuck_workers[:1]:
        own = own_code.quotable(run, stack)
        where = [own_code.quote(run, own) if own else "", _beneath(run, stack)]
        details.append(f"its loader's worker: {', '.join(filter(None, where))}")
    return list(filter(None, details))


def _beneath(run: Run, stack: Stack) -> str:
    own = stacks.own_frame(stack)
    if own and own != own_code.quotable(run, stack):  # a module of which there is no copy
        return f"in {own.function}, {'/'.join(PurePath(own.file).parts[-2:])}:{own.line}"
    call, phase = stacks.library_call(stack), stacks.phase(stack)
    return (f"in {call}" if call else "") + (f", in {phase}" if phase else "")


def as_text(run: Run) -> str:
    lines = []
    for position in positions(run):
        lines.append(f"{name_ranks(position.ranks)}: {position.doing}")
        details = (position.script_line, *position.details, position.waits_for)
        lines += [f"    {detail}" for detail in details if detail]
    return "\n".join(lines)
