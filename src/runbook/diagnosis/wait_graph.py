"""Follow the waits in Flight Recorder dumps, across process groups, to where they end."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import Literal

from runbook.diagnosis.readers.dumps import DEFAULT_GROUP, Call, Dump
from runbook.errors import BadInput

Reason = Literal[
    "absent",  # it never issued the call that others wait in, and it waits in none itself
    "stalled",  # its peers finished a call that its own GPU never did
    "no-dump",  # it left no dump, and every other member of the group is in the call
    "other-operation",  # it issued another operation under the same number
    "other-sizes",  # it issued the same operation with other shapes or types
    "other-group",  # it waits in another group, for ranks that wait for it
    "p2p-deadlock",  # the same, and a send or a receive is among the waits
    "group-order",  # the ranks made their groups, or first used them, in different orders
]
# No rank is to blame in these. They point at the network, or at NCCL itself.
Cause = (
    Reason
    | Literal[
        "all-arrived",  # every rank issued the call
        "first-collective",  # the same, and it is the group's first: they may never have connected
    ]
)

# Other operations may take different shapes on different ranks.
SAME_SIZES = ("all_reduce", "broadcast", "reduce", "_all_gather_base", "_reduce_scatter_base")
# These can finish on one rank before another has even begun.
ROOTED = ("broadcast", "reduce", "gather", "scatter", "_broadcast_oop", "_reduce_oop", "coalesced")
IN_FLIGHT = 64  # the most calls that a rank is taken to issue without waiting, as DDP's buckets


@dataclass(frozen=True)
class BlockedRanks:
    """Ranks that wait in the same call. All are victims, unless also named as culprits."""

    ranks: tuple[int, ...]
    call: Call  # as the first of them recorded it
    awaited: tuple[int, ...]  # members whose dumps show that they are not in this call
    unseen: tuple[int, ...]  # members that left no dump


@dataclass(frozen=True)
class Culprit:
    rank: int
    reason: Reason
    last: Call | None  # the call that differs, or that it waits in, or else its latest


@dataclass(frozen=True)
class Hang:
    """With waits but no culprits, the dumps do not single out a rank: see `cause`."""

    cause: Cause
    culprits: tuple[Culprit, ...]
    waits: tuple[BlockedRanks, ...]  # oldest first
    missing: tuple[int, ...]  # ranks that are known to exist and left no dump

    @property
    def culprit_ranks(self) -> list[int]:
        return [culprit.rank for culprit in self.culprits]

    @property
    def sure(self) -> bool:
        """False if so many dumps are missing that they may just not have been collected."""
        waiting = sum(len(wait.ranks) for wait in self.waits)
        return self.cause != "no-dump" or len(self.missing) < waiting


def follow_waits(dumps: Iterable[Dump], world_size: int = 0) -> Hang | None:
    """None if nobody waits. gloo's dumps may not tell the world size, so pass it if it is known."""
    job = _Job(dumps, world_size)
    blocked = {rank: call for rank in job.dumps if (call := job.blocked_in(rank))}
    behind = job.left_behind(blocked)
    # gloo has no GPU to stall, so such a dump is only older than its peers'.
    stalled = {rank for rank in behind if blocked[rank].backend != "gloo"}
    outdated = job.outdated() | behind - stalled
    waits = _waits(job, {rank: call for rank, call in blocked.items() if rank not in behind})
    waits = [wait for wait in waits if not wait.awaited or set(wait.awaited) - outdated]
    if not waits:
        return None

    awaited = {rank for wait in waits for rank in wait.awaited}
    reasons: dict[int, Reason] = dict.fromkeys(awaited - blocked.keys() - outdated, "absent")
    # That most GPUs stalled at once is less likely than that the network did.
    if 2 * len(stalled) <= len(job.dumps):
        reasons |= dict.fromkeys(stalled, "stalled")
    cause: Cause | None = None
    if strays := job.with_other_members():
        cause = "group-order"
        reasons = dict.fromkeys(strays if 2 * len(strays) < len(job.dumps) else (), "group-order")
    elif mismatches := list(_mismatches(job, blocked)):
        # Whatever else these ranks wait for follows from the mismatch.
        for sides in mismatches:
            cause = _difference(sides)
            for side in sides:
                reasons = {r: why for r, why in reasons.items() if r not in side.ranks}
                blocked |= dict.fromkeys(side.ranks, side.call)
            reasons |= dict.fromkeys(_odd_ones_out(job, sides), cause)
    else:
        for sides in _deadlocks(waits):
            cause = _difference(sides)
            reasons |= dict.fromkeys(_odd_ones_out(job, sides), cause)
    if not reasons and not cause:
        # A rank with no dump may itself have been waiting, so it is the last to be blamed.
        reasons = {rank: "no-dump" for wait in waits if not wait.awaited for rank in wait.unseen}

    culprits = [
        Culprit(rank, reason, blocked.get(rank) or job.latest(rank))
        for rank, reason in sorted(reasons.items())
    ]
    if not cause and culprits:
        cause = culprits[0].reason
    if not cause:
        first = all(_is_first(wait.call) for wait in waits)
        cause = "first-collective" if first else "all-arrived"
    waits.sort(key=lambda wait: wait.call.time)
    return Hang(cause, tuple(culprits), tuple(waits), job.missing)


def missing_dumps(dumps: Iterable[Dump], world_size: int = 0) -> tuple[int, ...]:
    """The ranks that are known to exist and left no dump, whether or not anybody waits."""
    return _Job(dumps, world_size).missing


class _Job:
    """What the dumps say together: who is in each group, and how far each rank got there."""

    def __init__(self, dumps: Iterable[Dump], world_size: int) -> None:
        self.dumps: dict[int, Dump] = {}
        for dump in sorted(dumps, key=lambda dump: dump.rank):
            if (first := self.dumps.setdefault(dump.rank, dump)) is not dump:
                raise BadInput(f"{first.path} and {dump.path} are both rank {dump.rank}. Keep one.")
        listed = {name: ranks for d in self.dumps.values() for name, ranks in d.members.items()}
        world = {*range(world_size), *self.dumps}.union(*listed.values())
        if max(world, default=0) < 2 * len(world):  # else the numbers are no ranks
            world = set(range(max(world) + 1))
        self.missing = tuple(sorted(world - self.dumps.keys()))

        self.members: dict[str, list[int]] = defaultdict(list)
        # Each collective, by its group and number, as each rank recorded it.
        self.versions: dict[tuple[str, int], dict[int, Call]] = defaultdict(dict)
        for rank, dump in self.dumps.items():
            for group in dump.issued:
                self.members[group].append(rank)
            for call in dump.calls:
                if not call.p2p:
                    self.versions[call.group, call.seq][rank] = call
        # gloo lists no members, so a rank with no dump may belong to any of its groups.
        for ranks in self.members.values():
            ranks += self.missing
        self.members[DEFAULT_GROUP] = sorted(world)
        self.members.update({name: list(ranks) for name, ranks in listed.items()})
        self._mismatched: dict[tuple[str, int], bool] = {}
        self._failed: dict[tuple[str, int], bool] = {}

    def latest(self, rank: int) -> Call | None:
        calls = self.dumps[rank].calls if rank in self.dumps else ()
        return calls[-1] if calls else None

    def blocked_in(self, rank: int) -> Call | None:
        """The call that the rank waits in, or waited in until it timed out."""
        calls = self.dumps[rank].calls
        if unfinished := next((call for call in calls if call.running or call.timed_out), None):
            return unfinished
        failed = [*takewhile(lambda call: self._has_failed(rank, call), reversed(calls))]
        return failed[-1] if failed else None

    def left_behind(self, blocked: Mapping[int, Call]) -> set[int]:
        """The ranks that show a collective as unfinished which a peer has finished."""
        ranks: set[int] = set()
        for call in {_place(call): call for call in blocked.values() if not call.p2p}.values():
            versions = self.versions[call.group, call.seq]
            unfinished = {rank for rank, own in versions.items() if own.running or own.timed_out}
            if not unfinished or call.op in ROOTED or self.is_mismatch(call):
                continue
            witness = min(unfinished)
            if any(
                self.has_issued(peer, call, witness)
                and (peer not in blocked or _place(blocked[peer]) != _place(call))
                for peer in set(self.members[call.group]) - unfinished
            ):
                ranks |= unfinished
        return ranks

    def outdated(self) -> set[int]:
        """The ranks whose dumps lack a collective that a peer finished, which took their part."""
        finished: dict[str, int] = defaultdict(int)
        for dump in self.dumps.values():
            for call in _finished(dump):
                if call.seq > finished[call.group] and not self.is_mismatch(call):
                    finished[call.group] = call.seq
        return {
            rank
            for rank, dump in self.dumps.items()
            if any(seq < finished[group] for group, seq in dump.issued.items())
        }

    def with_other_members(self) -> set[int]:
        """The ranks that disagree with most others on who is in a group.

        torch names groups by counting them, so one name then means two groups that overlap.
        """
        lists: dict[str, dict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, dump in self.dumps.items():
            for name, members in dump.members.items():
                if name:  # gloo lists one group, and not its name
                    lists[name][members].append(rank)
        strays: set[int] = set()
        for listers in lists.values():
            if max(Counter(rank for members in listers for rank in members).values()) > 1:
                most, *others = sorted(listers.values(), key=len, reverse=True)
                tied = others and len(others[0]) == len(most)
                strays.update(*others, self.dumps if tied else ())
        return strays

    def has_issued(self, rank: int, call: Call, witness: int) -> bool:
        """Whether `rank` has issued this collective of `witness`."""
        dump, other = self.dumps.get(rank), self.dumps[witness]
        if dump is None:
            return False
        if call.group in dump.issued:
            return dump.issued[call.group] >= call.seq
        # Counters outlive entries, but go by a local id, which only ranks with like groups share.
        # They also count sends and receives, which shows as a gap from the witness's entries.
        local_id = other.local_ids.get(call.group, -1)
        return (
            dump.counters.keys() == other.counters.keys()
            and other.counters.get(local_id) == other.issued[call.group]
            and dump.counters[local_id] >= call.seq
        )

    def is_mismatch(self, call: Call) -> bool:
        key = call.group, call.seq
        if key not in self._mismatched:
            self._mismatched[key] = len(set(map(_shape, self.versions[key].values()))) > 1
        return self._mismatched[key]

    def _has_failed(self, rank: int, call: Call) -> bool:
        """gloo's dump shows a call that timed out as finished, but its peers' dumps tell."""
        if call.completed or call.p2p:
            return False
        if (key := (call.group, call.seq)) not in self._failed:
            peers = self.dumps.keys() & self.members[call.group]
            self._failed[key] = self.is_mismatch(call) or not all(
                self.has_issued(peer, call, rank) for peer in peers
            )
        return self._failed[key]


def _finished(dump: Dump) -> Iterator[Call]:
    """The collectives that are known to have finished on this rank, and so began on all."""
    calls = dump.calls
    known = [call for call in calls if call.completed]
    if calls and calls[0].backend == "gloo":
        # gloo does not say. But a call that timed out is followed by a pause of that length, or
        # by nothing except the calls that were under way with it.
        steps = takewhile(lambda s: s[1].time - s[0].time < s[0].timeout, pairwise(calls))
        known = [call for call, _ in steps if not call.running]
        if not calls[-1].running:
            known = known[:-IN_FLIGHT]
    return (call for call in known if not call.p2p and call.op not in ROOTED)


def _place(call: Call) -> tuple[object, ...]:
    return call.group, call.seq, call.peer


def _shape(call: Call) -> tuple[object, ...]:
    """What must be the same on every rank."""
    return (call.op, call.sizes, call.dtypes) if call.op in SAME_SIZES else (call.op,)


def _is_first(call: Call) -> bool:
    return call.seq == 1 and not call.p2p


def _waits(job: _Job, blocked: Mapping[int, Call]) -> list[BlockedRanks]:
    together = defaultdict(list)
    for rank, call in blocked.items():
        together[_place(call), _shape(call)].append(rank)
    waits = []
    for ranks in together.values():
        call = blocked[ranks[0]]
        members = job.members[call.group]
        others = set(members if call.peer is None else members[call.peer : call.peer + 1])
        others -= set(ranks)
        seen = sorted(rank for rank in others if rank in job.dumps)
        awaited = [rank for rank in seen if not _has_done(job, rank, call, ranks[0], blocked)]
        unseen = sorted(others.difference(seen))
        waits.append(BlockedRanks(tuple(ranks), call, tuple(awaited), tuple(unseen)))
    return waits


def _has_done(job: _Job, rank: int, call: Call, witness: int, blocked: Mapping[int, Call]) -> bool:
    """Whether `rank` has done its part of the call that `witness` waits in."""
    own_wait = blocked.get(rank)
    if call.peer is not None:
        # The sends and receives of one batch share a number, and are under way together.
        members = job.members[call.group]
        return own_wait is not None and any(
            (own.group, own.seq) == (call.group, own_wait.seq)
            and own.op != call.op
            and members[own.peer : own.peer + 1] == [witness]
            for own in job.dumps[rank].calls
            if own.peer is not None and own_wait.peer is not None
        )
    own = job.versions[call.group, call.seq].get(rank)
    if own and (own.running or own is own_wait):
        return False
    return job.has_issued(rank, call, witness)


def _mismatches(job: _Job, blocked: Mapping[int, Call]) -> Iterator[list[BlockedRanks]]:
    """For each group in which a rank waits, the sides of the first collective that differs.

    NCCL does not compare calls, so the odd rank's may complete, and it then waits in a later one.
    """
    reached: dict[str, int] = defaultdict(int)
    for call in blocked.values():
        if not call.p2p:
            reached[call.group] = max(reached[call.group], call.seq)
    for (group, seq), versions in sorted(job.versions.items()):
        if seq <= reached[group] and versions and job.is_mismatch(next(iter(versions.values()))):
            sides = defaultdict(list)
            for rank, call in versions.items():
                sides[_shape(call)].append(rank)
            yield [BlockedRanks(tuple(r), versions[r[0]], (), ()) for r in sides.values()]
            reached[group] = -1


def _deadlocks(waits: list[BlockedRanks]) -> list[list[BlockedRanks]]:
    """The sets of waits that wait for each other, and for nothing else."""
    wait_of = {rank: at for at, wait in enumerate(waits) for rank in wait.ranks}
    # -1 stands for any rank that waits for nobody.
    edges = {at: {wait_of.get(rank, -1) for rank in wait.awaited} for at, wait in enumerate(waits)}
    return [[waits[at] for at in sides] for sides in cycles(edges)]


def cycles(edges: Mapping[int, Set[int]]) -> list[list[int]]:
    """The sets of nodes that lead to each other, and to nothing else. -1 is a way out."""
    back = defaultdict(set)
    for start, ends in edges.items():
        for end in ends:
            back[end].add(start)
    closed, settled = [], _reach(back, -1)
    for start in edges:
        # Going on to a wait that cannot lead back ends among waits that all lead to each other.
        while start not in settled:
            ahead, behind = _reach(edges, start), _reach(back, start)
            settled |= behind
            if ahead <= behind and len(ahead) > 1:
                closed.append(sorted(ahead))
            start = max(ahead - settled, default=-1)
    return sorted(closed)


def _reach(edges: Mapping[int, Set[int]], start: int) -> set[int]:
    seen, frontier = {start}, {start}
    while frontier:
        frontier = {end for at in frontier for end in edges.get(at, ())} - seen
        seen |= frontier
    return seen


def _difference(sides: list[BlockedRanks]) -> Reason:
    calls = [side.call for side in sides]
    if any(call.p2p for call in calls):
        return "p2p-deadlock"
    if len(set(map(_place, calls))) > 1:
        # NCCL makes a group's communicator in its first collective.
        return "group-order" if all(map(_is_first, calls)) else "other-group"
    return "other-operation" if len({call.op for call in calls}) > 1 else "other-sizes"


def _odd_ones_out(job: _Job, sides: list[BlockedRanks]) -> list[int]:
    """All but the largest side; among equals, all but the one that keeps to its routine."""
    if all(side.call.p2p for side in sides):
        return []  # a pipeline's stages differ by design
    weights = [
        (len(side.ranks), _is_routine(job.dumps[side.ranks[0]], side.call)) for side in sides
    ]
    best = max(weights)
    no_majority = len(sides) > 2 and 2 * best[0] <= sum(size for size, _ in weights)
    if no_majority or weights.count(best) > 1:
        return []
    return [r for side, own in zip(sides, weights, strict=True) if own < best for r in side.ranks]


def _is_routine(dump: Dump, call: Call) -> bool:
    """Whether this call has followed the one before it at some earlier time."""
    earlier = [(c.group, _shape(c)) for c in dump.calls[: dump.calls.index(call) + 1]]
    steps = list(pairwise(earlier))
    return bool(steps) and steps.count(steps[-1]) > 1
