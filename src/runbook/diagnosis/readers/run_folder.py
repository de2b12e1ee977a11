"""Add a run folder's events to a job's state. The lab's and the scripts' names are never read."""

import math
import signal
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import PurePath
from typing import Any

from runbook.diagnosis import model, own_code, stacks
from runbook.diagnosis.model import Event, Exit, JobState, Match, Moment, Raised, Time, ranks_of
from runbook.diagnosis.readers.logs.tracebacks import accused_in
from runbook.diagnosis.readers.samples import summarize
from runbook.diagnosis.result import RankState, name_ranks
from runbook.diagnosis.signatures import Signature
from runbook.runs import Rank, Run
from runbook.runs.rank import Group
from runbook.runs.run import OOM_KILLED
from runbook.runs.stacks import Stack, from_script

GAVE_UP = ("timed out", "size mismatch")
SIGNALLED = ("SIGTERM", "peer left")
UNHARMED = ("finished", "running", "not started")
ECHOES = (*GAVE_UP, *SIGNALLED)
SEEN_WITHIN_S = 1  # a node notices a rank's death a little after its peers do
LONG_WAIT_S = 10  # in a job that did not end by itself, a shorter wait is no stall
# By the Flight Recorder.
UNRECORDED = ("", "send", "recv", "new_group", "monitored_barrier", "destroy_process_group")
OF_ALL_RANKS = (stacks.in_teardown, stacks.in_lightnings_barrier)  # unrecorded, and wait for all
# How faulthandler, or the lack of any word, names a signal.
SIGNALS = {
    "killed": signal.SIGKILL,
    "aborted": signal.SIGABRT,
    "segmentation fault": signal.SIGSEGV,
    "bus error": signal.SIGBUS,
    "illegal instruction": signal.SIGILL,
    "floating-point exception": signal.SIGFPE,
    "floating point exception": signal.SIGFPE,
}


def add_run(job: JobState, run: Run, signatures: Sequence[Signature]) -> None:
    """The probe saw each rank from inside, so its word replaces the logs' on where ranks stood."""
    run = run.before_stop
    roots = ranks_of(e for e in job.events if isinstance(e, Exit) and e.first)
    stopped_at = _stopped_from_outside(job, run)
    job.events = [event for event in job.events if _still_counts(event, run)]
    job.events += [*_measurements(run), *_groups(run), *_paces(run), *_divergences(run)]
    if not run.finished:
        died = [rank for rank in _died_first(run) if not _ended_with(rank, stopped_at)]
        job.events += [event for rank in died for event in _death(run, rank, signatures)]
        job.events += _positions(run, bool(died), signatures)
        job.events += _terminations(run, roots)
    job.world = job.visible = {rank.number for rank in run.ranks}
    job.world_is_stated, job.filtered, job.training, job.report = True, False, True, []
    # Local nodes share a host, so the node's number is given too.
    started = (rank for rank in run.ranks if rank.events)
    job.hosts = {r.number: f"{r.last('start')['host']} (node {r.node})" for r in started}
    job.recording = _recording(run)


def notes(run: Run) -> list[str]:
    about = (_about_its_end, _about_restarts, _about_recoveries, _about_untimed_steps)
    return [note for each in about for note in each(run)]


def _about_untimed_steps(run: Run) -> list[str]:
    if run.backend != "nccl" or len(run.ranks) == 1 or not (run.finished or run.running):
        return []
    profile = run.ranks[0].profile
    if profile.timed_steps or len(profile.step_s) < model.Pace.FEWEST_STEPS:
        return []
    return [
        "A rank that is slow in its forward or backward pass would not show. To look for one, "
        "record the job with TORCH_NCCL_ENABLE_TIMING=1."
    ]


def _about_restarts(run: Run) -> list[str]:
    if not run.restarts:
        return []
    last = run.restarts[-1]
    end = "finished" if last.finished else "is running" if last.running else "did not finish"
    return [
        f"This is about the job's first ranks. It was started again with {len(last.ranks)} of "
        f"{len(run.ranks)}, and {end}: {last.folder}"
    ]


def _about_recoveries(run: Run) -> list[str]:
    recovered = [rank for rank in run.ranks if rank.last("backward") and not _onset(rank)]
    if not recovered:
        return []
    rank = min(recovered, key=lambda rank: rank.reports("backward")[0]["number"])
    first = rank.reports("backward")[0]
    return [
        f"The loss of rank {rank.number} was {first['value']} at backward pass {first['number']}, "
        "and later finite again."
    ]


def _about_its_end(run: Run) -> list[str]:
    if run.running:
        return ["The job is still running."]
    if run.recorder_problem:
        return [run.recorder_problem]
    why = "its client was killed" if run.state == "running" else run.state
    return [] if run.state == "ended" else [f"The job did not end by itself: {why}."]


def _still_counts(event: Event, run: Run) -> bool:
    if run.finished:
        return isinstance(event, model.Progress)
    if isinstance(event, Match):
        if event.raised and event.raised.fatal and _outlived_the_stop(run, event.rank):
            return False
        page = event.signature.page
        # Unless the job ended by itself, the signals that its launchers report were the kit's own.
        of_a_signal = page in ("preempted", "host-oom") or event.signature.variant == "hidden"
        stop = of_a_signal and event.signature.role == "echo"
        return not stop or (run.state == "ended" and page != "host-oom")
    if isinstance(event, Raised):
        return event.rank is None
    return not isinstance(
        event, model.Wait | Exit | model.Signalled | model.Snapshot | model.Issued | model.Imported
    )


def _outlived_the_stop(run: Run, number: int | None) -> bool:
    """Whether the kit ended this rank. The error that it then died with is the kit's doing."""
    alive = number is not None and number < len(run.ranks) and run.ranks[number].ending == "running"
    return alive and not run.running and not run.ranks[number or 0].last("error")


def _recording(run: Run) -> model.Recording:
    homeless = [rank for rank in run.ranks if (rank.local_rank or 0) >= run.slots[rank.node]]
    misplaced = all(rank.events for rank in run.ranks) and run.real_slots != run.slots
    joined = any(rank.last("joined") for rank in run.ranks)
    oom_killed = [rank for rank in run.ranks if run.ending(rank.node) == OOM_KILLED]
    return model.Recording(
        finished=run.finished,
        failed=_has_failed(run),
        slots=run.slots,
        started=run.real_slots,
        misplaced=tuple(
            Event(*_at(run, rank, "start", f"on node {rank.node}, as local rank {rank.local_rank}"))
            for rank in (homeless or run.ranks if misplaced else ())
        ),
        homeless=tuple(rank.number for rank in homeless),
        out_of_memory=run.state == "memory" or bool(oom_killed),
        peak_mib=run.peak.pss_mib(),
        spawning=tuple(
            Event(*_where(run, rank, rank.ended))
            for rank in run.ranks
            if run.imports and rank.ended_in_spawn
        ),
        never_met=not joined and not run.finished and (run.state == "deadline" or run.stalled),
        never_started=tuple(rank.number for rank in run.ranks if not rank.events),
        lost=tuple(
            _node_ended(run, rank)
            for rank in run.ranks
            if (_lost_its_node(run, rank) or run.ending(rank.node)) and rank not in oom_killed
        ),
        oom_killed=tuple(_node_ended(run, rank) for rank in oom_killed),
        steps_begun={rank.number: rank.steps for rank in run.ranks},
        steps_done={rank.number: rank.steps_done for rank in run.ranks},
        states={rank.number: _state(run, rank) for rank in run.ranks},
    )


def _lost_its_node(run: Run, rank: Rank) -> bool:
    return rank.ending == "node lost" or (rank.ending == "killed" and run.was_killed(rank.node))


def _node_ended(run: Run, rank: Rank) -> Event:
    if not (ending := run.ending(rank.node)):
        how = "its node gave no result" if rank.lost else "killed together with its launcher"
        return Event(*_at(run, rank, "start", how))
    text = f"rank {rank.number}: its node {run.host(rank.node)} ended ({ending})"
    return Event(Moment(str(run.folder / "manifest.json")), text, rank.number)


def _has_failed(run: Run) -> bool:
    """A healthy job that its user interrupts has not."""
    if run.running or run.state == "interrupted":
        return run.stalled or not {rank.ending for rank in run.ranks} <= {*UNHARMED, *SIGNALLED}
    return not run.finished


def _state(run: Run, rank: Rank) -> RankState:
    if rank.stuck or rank.ending in GAVE_UP:
        return RankState("waiting", _doing(run, rank))
    if run.cut_short(rank):
        return RankState("running", _doing(run, rank))
    if rank.ending in ("finished", "running"):
        return RankState("finished" if rank.finished else "running", rank.ending)
    return RankState("failed" if rank.events else "silent", rank.ending)


def _measurements(run: Run) -> Iterator[Event]:
    for worker in (each for each in run.imports if each.role == "worker"):
        text = f"process {worker.pid}, a child of rank {worker.rank}, imported the package"
        moment = Moment(str(run.folder / f"events/node{worker.node}.jsonl"))
        yield model.Imported(moment, text, by_worker=True)
    for rank in run.ranks:
        if isinstance(steps := rank.last("plan").get("steps"), int) and not run.finished:
            planned = _at(run, rank, "plan", f"planned {steps} steps")
            yield model.Size(*planned, label="plan", count=steps, unit="planned steps")
        if done := rank.last("step_done"):
            moment, text, number = _at(run, rank, "step_done", f"did {rank.steps_done} steps")
            yield model.Progress(moment._replace(time=Time(done["time"])), text, number)
        if isinstance(loss := rank.last("loss").get("value"), float):
            yield model.Progress(*_at(run, rank, "loss", f"its last loss is {loss}"), loss=loss)


def _groups(run: Run) -> Iterator[Event]:
    everyone, named = tuple(range(len(run.ranks))), cache(name_ranks)
    for rank in run.ranks:
        groups = dict(rank.groups)
        if rank.stuck and rank.stuck.op == "new_group":
            groups[rank.stuck.group] = Group(rank.stuck.peers, 0)
        for name, (members, transfers) in groups.items():
            listed = named(members) if members else "all ranks"
            at = _at(run, rank, "groups", f"its group {name} holds {listed}")
            yield model.Grouped(*at, name=name, members=members or everyone, transfers=transfers)


def _paces(run: Run) -> Iterator[Event]:
    waited = "waited or used its GPU" if run.backend == "nccl" else "waited"
    for rank in run.ranks:
        if not (pace := summarize(run, rank)):
            continue
        text = f"rank {rank.number}: {waited} in {pace.waiting:.0%} of {pace.samples} samples"
        if pace.timed:
            text = f"rank {rank.number}: in NCCL's calls for {pace.waiting:.0%} of its time"
        if pace.waiting < 0.75 and (line := _line(run, pace.busiest)):
            text += f", and worked mostly{line.removeprefix(',')}"
        yield model.Pace(
            Moment(str(run.folder / f"samples/rank{rank.number}.json")),
            text,
            rank.number,
            stack=pace.busiest,
            steps=pace.steps,
            optimizes=pace.optimizes,
            step_s=pace.step_s,
            samples=pace.samples,
            waiting=pace.waiting,
            on_gpu=pace.on_gpu,
        )


def _divergences(run: Run) -> Iterator[Event]:
    for rank in run.ranks:
        if onset := _onset(rank):
            stack, number = from_script(onset["stack"], rank.script), onset["number"]
            text = f"loss {onset['value']} at backward pass {number}"
            text += f", after {onset['previous']}" if number > 1 else ""
            grown = abs(float(onset["previous"])) > model.GROWN * abs(float(onset["first"]))
            at = _at(run, rank, "backward", text + _line(run, stack))
            yield model.Diverged(*at, stack=stack, number=number, sudden=not grown)


def _onset(rank: Rank) -> dict[str, Any]:
    """The event from which on its loss was not finite, or an empty one."""
    onsets = [e for e in rank.reports("backward") if not math.isfinite(float(e["value"]))]
    if not onsets or onsets[-1] is not rank.last("backward"):
        return {}
    # While gradients accumulate, the losses after a bad one are finite until the optimizer's step.
    return next(onset for onset in onsets if onset["steps"] >= onsets[-1]["steps"] - 1)


def _died_first(run: Run) -> list[Rank]:
    """The ranks whose end was no echo of another's."""
    failed = [rank for rank in run.ranks if rank.ended is not None and not rank.finished]
    start = min(map(_failed_at, failed), default=0)
    stalled = min((_failed_at(r) for r in failed if r.ending in GAVE_UP), default=math.inf)
    return [
        rank
        for rank in failed
        if rank.ending not in (*ECHOES, *UNHARMED)
        and not _lost_its_node(run, rank)
        and _failed_at(rank) < min(stalled, start + SEEN_WITHIN_S)
        and (rank.ending != "killed" or run.state == "ended")  # or else the kit killed it
    ]


def _stopped_from_outside(job: JobState, run: Run) -> float:
    """When ranks first ended under a launcher that got a signal, and that saw no rank fail."""
    told = {
        e.moment.file
        for e in job.events
        if isinstance(e, Match) and e.signature.page == "preempted"
    }
    told -= {event.moment.file for event in job.events if isinstance(event, Exit)}
    logs = {PurePath(file).name for file in told}
    ends = (r.ended for r in run.ranks if r.ending == "SIGTERM" and f"node{r.node}.log" in logs)
    return min(filter(None, ends), default=math.inf)


def _ended_with(rank: Rank, stopped_at: float) -> bool:
    """A rank that a stop catches in the middle of a collective can end in any way."""
    return (rank.ended or 0) >= stopped_at and _failed_at(rank) > stopped_at - SEEN_WITHIN_S


def _death(run: Run, rank: Rank, signatures: Sequence[Signature]) -> Iterator[Event]:
    moment, text, number = _where(run, rank, _failed_at(rank))
    if not (error := rank.last("error")):
        code = rank.last("exit").get("code") or -SIGNALS.get(rank.ending, signal.SIGABRT)
        yield Exit(moment, text, number, code=code, first=True)
        return
    raised = _raised((moment, text, number), error, rank.stack, signatures)
    yield from (raised, *raised.matches)


def _handled(run: Run, rank: Rank, signatures: Sequence[Signature]) -> Raised | None:
    """The exception that the rank had in hand as it began to wait."""
    if not (rank.stuck and (error := rank.stuck.handling)):
        return None
    stack = from_script(error["stack"], rank.script)
    said = f"{error['type']} ({error['message'][:200]}){_line(run, stack)}"
    moment, text, number = _at(run, rank, "wait", said)
    at = moment._replace(time=Time(rank.stuck.since)), text, number
    return _raised(at, error, stack, signatures)


def _raised(
    at: tuple[Moment, str, int],
    error: dict[str, Any],
    stack: Stack,
    signatures: Sequence[Signature],
) -> Raised:
    raised = Raised(*at, stack=stack, type=error["type"], uncaught=True)
    message = f"{error['type']}: {error['message']}"
    raised.accused = accused_in(message)
    raised.chain.append(raised)
    # Under its own launcher a job's logs may not be in the folder.
    frames = "\n".join(f'File "{f.file}", line {f.line}, in {f.function}' for f in stack)
    for signature in signatures:
        if signature.role != "lead-up" and signature.search(
            frames if signature.role == "frame" else message
        ):
            raised.matches.append(Match(*at, signature=signature, raised=raised, message=message))
    return raised


def _positions(run: Run, one_died: bool, signatures: Sequence[Signature]) -> Iterator[Event]:
    """Who was where when the first collective gave up."""
    gave_up = [rank for rank in run.ranks if rank.ending in GAVE_UP]
    moment = min(map(_failed_at, gave_up), default=run.now)
    timed_out = any(rank.ending == "timed out" for rank in gave_up)
    finished = [rank for rank in run.ranks if _script_ended(rank)]
    waiting = [
        rank
        for rank in run.ranks
        if (rank.stuck and rank.stuck.since < moment)
        or (rank in gave_up and _failed_at(rank) < moment + SEEN_WITHIN_S)
        or _waits_unrecorded(run, rank)
        or (rank.ending == "peer left" and (finished or not timed_out))
    ]
    longest = max((rank.stuck.seconds for rank in waiting if rank.stuck), default=0)
    transfers = run.state == "deadline" and any(_waits_unrecorded(run, r) for r in waiting)
    stood_still = run.stalled or longest >= LONG_WAIT_S or transfers
    hung = bool(finished) if run.state == "ended" else stood_still
    stalled = bool(gave_up or (waiting and hung and not one_died))
    for rank in waiting:
        located = own_code.locate(run, rank.stack)
        wait = model.Wait(*_where(run, rank, moment), **located, ended="peer left")
        if rank.stuck:
            wait.op, wait.seq, wait.group = rank.stuck.op, rank.stuck.seq, rank.stuck.group
            wait.awaited = run.at_first_timeout.awaited.get(rank.number)
            wait.ran_on = run.backend == "nccl" and not stacks.in_collective(wait.stack)
            wait.handling = _handled(run, rank, signatures)
        elif is_in := next((is_in for is_in in OF_ALL_RANKS if is_in(rank.stack)), None):
            wait.awaited = frozenset(r.number for r in run.ranks if not is_in(r.stack))
        if stalled:
            wait.ended = "timeout" if rank.ending == "timed out" else "not yet"
        yield wait
    if not stalled:
        if run.stalled and run.backend and not (waiting or one_died):
            still = (rank for rank in run.ranks if rank.stall)
            yield from (event for rank in still for event in _outside(run, rank, moment))
        return
    yield from (Exit(*_where(run, rank, rank.ended), code=0) for rank in finished)
    for number, call in run.mismatch.items():
        yield model.Called(*_where(run, run.ranks[number], moment), call=call.op)
    # gloo aborts on a mismatch before the probe has seen the others wait.
    if not any(rank.ending == "size mismatch" for rank in gave_up):
        accounted = {rank.number for rank in (*waiting, *finished)}
        for rank in run.ranks:
            then = run.at_first_timeout.ranks[rank.number]
            if rank.events and rank.number not in accounted and not (then.ended and gave_up):
                yield from _outside(run, then if then.stack else rank, moment)


def _outside(run: Run, rank: Rank, moment: float) -> Iterator[Event]:
    located = own_code.locate(run, rank.stack)
    at, exiting = _where(run, rank, moment), bool(rank.lingering_thread)
    yield model.Snapshot(*at, **located, outside=True, of_hang=True, exiting=exiting)
    for stack in rank.stuck_workers:
        at = _at(run, rank, "worker", f"its worker is in a batch{_line(run, stack)}")
        yield model.WorkerSnapshot(*at, stack=stack)


def _waits_unrecorded(run: Run, rank: Rank) -> bool:
    """Whether only its stack shows a wait, since the probe had no time to see one."""
    stack = rank.stack
    if rank.stuck or rank.ending not in (*ECHOES, "running", "killed") or not stack:
        return False
    if not stacks.in_communication(stack, run.source(stack[-1])) or stacks.in_rendezvous(stack):
        return False
    # One that ended in a collective which the recorder never showed as waiting came too late.
    return rank.ending == "running" or stacks.c10d_call(stack) in UNRECORDED


def _terminations(run: Run, roots: set[int]) -> Iterator[Event]:
    """Only a SIGTERM that came before any failure. Under NCCL, the others may then time out."""
    then = run.at_first_timeout.ranks
    if run.state == "ended" and {rank.ending for rank in then} <= {*SIGNALLED, "running"}:
        for rank in run.ranks:
            if rank.ending == "SIGTERM" and not _script_ended(rank) and then[rank.number].ended:
                ended = _where(run, rank, rank.ended)
                yield Exit(*ended, code=model.SIGTERM, first=rank.number in roots)


def _script_ended(rank: Rank) -> bool:
    """True also if the launcher's SIGTERM then caught it on its way out."""
    return rank.last("exit").get("code") == 0


def _failed_at(rank: Rank) -> float:
    return rank.failed_at or rank.ended or rank.now


def _doing(run: Run, rank: Rank) -> str:
    if wait := rank.stuck:
        return (
            f"in {wait.call}" if wait.is_transfer or not wait.seq else f"in {wait.op} #{wait.seq}"
        )
    if rank.lingering_thread:
        return f"its script has ended, and its thread {rank.lingering_thread} has not"
    if run.cut_short(rank) or rank.ending == "running":
        return f"in {stacks.c10d_call(rank.stack) or 'no collective'}"
    return rank.ending


def _line(run: Run, stack: Stack) -> str:
    frame = own_code.quotable(run, stack)
    return f", at {own_code.quote(run, frame)}" if frame else ""


def _where(run: Run, rank: Rank, time: float | None) -> tuple[Moment, str, int]:
    doing, place = _doing(run, rank), _line(run, rank.stack)
    said = rank.last("error").get("message", "") if rank.ending not in ECHOES else ""
    text = f"{doing} ({said[:200]}){place}" if said else doing + place
    moment, text, number = _at(
        run, rank, "wait" if rank.stuck else "stall" if rank.stall else "error", text
    )
    return moment._replace(time=Time(time) if time else None), text, number


def _at(run: Run, rank: Rank, kind: str, text: str) -> tuple[Moment, str, int]:
    """The rank's last event of this kind."""
    lines = [number for number, event in enumerate(rank.events, 1) if event["kind"] == kind]
    file = run.folder / f"events/rank{rank.number}.jsonl"
    return Moment(str(file), lines[-1] if lines else 0), f"rank {rank.number}: {text}", rank.number
