"""What one rank did, read from its events."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from runbook.runs import endings
from runbook.runs.collectives import Collective, read_collectives
from runbook.runs.files import FileText, read_text
from runbook.runs.samples import Profile, read_profile
from runbook.runs.stacks import Stack, from_script, in_worker, parse_fault

Event = dict[str, Any]

LOG_TAIL_BYTES = 2**20  # in which a dying rank's last message is looked for
TRANSFERS = ("send", "recv", "isend", "irecv", "send or recv")


class Group(NamedTuple):
    """A process group, as one of its members knows it."""

    ranks: tuple[int, ...]  # empty for the default group
    transfers: int  # at least this many sends and receives went through it


@dataclass(frozen=True)
class Wait:
    """A collective, a send or a receive that stayed unfinished for long enough to be seen."""

    op: str
    group: str
    seq: int
    since: float
    until: float
    timeout_s: float
    stack: Stack  # where it was issued or, if that is unknown, where the script stood meanwhile
    resumed: bool
    peers: tuple[int, ...] = ()  # of a send or a receive, or the members of a new group
    handling: Event | None = None  # the exception in whose `finally` or `except` the call stands

    @property
    def is_transfer(self) -> bool:
        return self.op in TRANSFERS

    @property
    def call(self) -> str:
        """As in "recv from rank 1", or just "all_reduce"."""
        if not (self.is_transfer and len(self.peers) == 1):
            return self.op
        return f"{self.op} {'to' if self.op.endswith('send') else 'from'} rank {self.peers[0]}"

    @property
    def seconds(self) -> float:
        return self.until - self.since


@dataclass(frozen=True)
class Rank:
    number: int
    node: int
    script: str  # its path, as this rank ran it
    events: list[Event]
    log: FileText = FileText()
    fault: str = ""  # what faulthandler wrote
    gone: float | None = None  # when its node saw the process end
    now: float = 0
    lost: bool = False  # its node gave no result, so its events may be cut short
    dump: FileText = FileText()  # of the Flight Recorder, as JSON
    samples: FileText = FileText()  # of its stack, as JSON
    stopped_at: Stack = ()  # where the kit's own SIGTERM then found it

    def reports(self, kind: str) -> list[Event]:
        """Its events of this kind, oldest first."""
        return [event for event in self.events if event["kind"] == kind]

    def last(self, kind: str) -> Event:
        """The latest event of this kind, or an empty one."""
        return next((event for event in reversed(self.events) if event["kind"] == kind), {})

    @property
    def local_rank(self) -> int | None:
        return self.last("start").get("local_rank")

    @property
    def steps(self) -> int:
        """How many training steps it began."""
        return len(self.reports("step"))

    @property
    def steps_done(self) -> int:
        return len(self.reports("step_done"))

    @property
    def collectives(self) -> int:
        return int(self.last("collectives").get("count", 0))

    @cached_property
    def issued(self) -> list[Collective]:
        """Its latest collectives, as of its last wait, stall or exit."""
        return read_collectives(self.dump, self.script)

    @cached_property
    def groups(self) -> dict[str, Group]:
        """The process groups that it is a member of, by name."""
        known = self.last("groups").get("groups", {})
        return {name: Group(tuple(g["ranks"] or ()), g["transfers"]) for name, g in known.items()}

    @property
    def profile(self) -> Profile:
        """Its latest steps, and samples of its stack during them. Each call reads the file."""
        return read_profile(self.samples, self.script)

    @property
    def stuck_workers(self) -> list[Stack]:
        """Where its DataLoader's workers stood in a batch that they never finished."""
        latest = {event["pid"]: event["stack"] for event in self.reports("worker")}
        stacks = (from_script(stack, self.script) for stack in latest.values() if stack)
        return [in_worker(stack) for stack in stacks]

    @property
    def finished(self) -> bool:
        return self.last("exit").get("code") == 0 and not (self.fault or self.lingering_thread)

    @property
    def lingering_thread(self) -> str:
        """The name of a thread that keeps the process from exiting after the script's end."""
        return str(self.stall.get("thread", ""))

    @property
    def ended(self) -> float | None:
        return self.gone if self.lingering_thread else self.last("exit").get("time", self.gone)

    @property
    def failed_at(self) -> float | None:
        """When it failed. After a timeout, NCCL lets the process live on for a while."""
        if self.finished:
            return None
        if wait := self.timed_out_in:
            return min(wait.since + wait.timeout_s, wait.until)
        return self.last("error").get("time", self.ended)

    @cached_property
    def waits(self) -> list[Wait]:
        # A collective that fails also moves the counters; so the stack it died with decides.
        failed_at = self.last("error").get("time")
        waits = {}
        for at, event in enumerate(self.events):
            if event["kind"] != "wait":
                continue
            later = (self.events[n] for n in range(at, len(self.events)))
            resume = next((e["time"] for e in later if e["kind"] == "resume"), None)
            stood_at = from_script(event["stack"], self.script)
            waits[event["group"], event["seq"], event["since"]] = Wait(
                op=event["op"],
                group=event["group"],
                seq=event["seq"],
                since=event["since"],
                until=min(t for t in (resume, failed_at, self.ended, self.now) if t is not None),
                timeout_s=event["timeout_s"],
                stack=from_script(event.get("issued_at", ()), self.script) or stood_at,
                resumed=resume is not None and stood_at != self.final_stack,
                peers=tuple(event.get("peers", ())),
                handling=event.get("handling"),
            )
        return list(waits.values())

    @cached_property
    def timed_out_in(self) -> Wait | None:
        """The collective that the back end gave up on.

        Under NCCL it can still finish, if a late rank arrives before the watchdog aborts.
        """
        if self.ending != "timed out":
            return None
        # The words of an error prove nothing without a wait that the Flight Recorder saw.
        long = (w for w in self.waits if w.seconds > w.timeout_s * (1 if w.resumed else 0.5))
        return next(long, None)

    @cached_property
    def stuck(self) -> Wait | None:
        """The collective that it is waiting in now, timed out in, or never came out of."""
        unfinished = not self.finished and self.waits and not self.waits[-1].resumed
        return self.timed_out_in or (self.waits[-1] if unfinished else None)

    @cached_property
    def final_stack(self) -> Stack:
        """Where it was when an exception or a signal ended it."""
        if error := self.last("error"):
            return from_script(error["stack"], self.script)
        return parse_fault(self.fault, self.script)[1]

    @property
    def ended_in_spawn(self) -> bool:
        """Whether it was handing its dataset to a spawned DataLoader worker, which copies it."""
        files = "".join(frame.file for frame in self.final_stack)
        return "data/dataloader.py" in files and "popen_spawn_posix.py" in files

    @property
    def stack(self) -> Stack:
        """Where it is stuck, or else where it died, or else where it stalled."""
        if self.stuck:
            return self.stuck.stack
        seen = self.stall or self.last("py_spy")
        stalled_at = from_script(seen.get("stack", ()), self.script)
        return self.final_stack or stalled_at or self.stopped_at

    @property
    def stall(self) -> Event:
        """Its event saying that no collective has moved for a while, unless one has since."""
        kinds = ("stall", "collectives", "joined", "exit")
        last = next((event for event in reversed(self.events) if event["kind"] in kinds), {})
        return last if last.get("kind") == "stall" else {}

    def inside(self, function: str) -> bool:
        return any(frame.function == function for frame in self.stack)

    def went_into(self, function: str) -> bool:
        """Whether it is inside this function, or issued one of its latest collectives from it."""
        frames = (frame for collective in self.issued for frame in collective.stack)
        return self.inside(function) or any(frame.function == function for frame in frames)

    @property
    def ending(self) -> str:
        """How it ended, in a word or two."""
        return self._end[0]

    @property
    def message(self) -> str:
        """The line in which the back end, or else Python, said why it ended."""
        return self._end[1]

    @cached_property
    def _end(self) -> tuple[str, str]:
        if self.ended is None:
            return "running" if self.events else "not started", ""
        if self.finished:
            return "finished", ""
        error = self.last("error")
        signal = parse_fault(self.fault, self.script)[0]
        # A C++ thread that aborts the process raises no exception, and explains itself on stderr.
        # NCCL's waits for its dump first, and in that time the launcher's SIGTERM may come.
        lingered = signal == "SIGTERM" and self.last("joined").get("backend") == "nccl"
        explained_in_log = signal == "aborted" or lingered
        said = read_text(vars(self)["log"], LOG_TAIL_BYTES) if explained_in_log else ""
        if known := endings.recognize(f"{said}\n{error.get('message', '')}"):
            return known
        if error:
            return error["type"], error["message"].strip().partition("\n")[0]
        if signal:
            return signal, ""
        if self.lingering_thread:  # under its own launcher, nothing tells of its life since
            return "running", ""
        if self.last("exit"):
            return f"exit {self.last('exit')['code']}", ""
        return "node lost" if self.lost else "killed", ""
