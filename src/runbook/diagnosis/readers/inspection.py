"""Add what `runbook inspect` saw of a running job to its state."""

import json
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from runbook.diagnosis import model, stacks
from runbook.diagnosis.model import Event, Exit, JobState, Moment, Snapshot, Wait, WorkerSnapshot
from runbook.diagnosis.motion import (
    Motion,
    Watched,
    as_stack,
    is_lopsided,
    job_moves,
    watched_ranks,
)
from runbook.diagnosis.own_code import locate
from runbook.diagnosis.result import RankState, State, name_ranks
from runbook.runs import Run
from runbook.runs.files import read_text
from runbook.runs.stacks import Stack

SHORTEST_PACE_S = 5  # of a watch that may name a straggler
LONGEST_STEP = 0.4  # of the watch, so that no single pause makes the ranks lopsided
STATES: dict[Motion, State] = {
    Motion.WAITING: "waiting",
    Motion.STOPPED: "silent",
    Motion.UNREAD: "silent",
}


def add_inspection(job: JobState, run: Run) -> None:
    """The stacks are of this moment, so they replace what the logs say of where ranks stood."""
    facts, ranks = run.inspection or {}, watched_ranks(run)
    moves, seen = job_moves(ranks), {each.rank.number for each in ranks}
    manifest = Moment(str(run.folder / "manifest.json"))
    if moves:
        job.events = [event for event in job.events if isinstance(event, model.Progress)]
        if is_lopsided(ranks) and _shows_several_steps(run, ranks):
            job.events += [_pace(run, each) for each in ranks if each.samples]
    else:
        job.events = _of_this_attempt(job.events, seen)
        job.events += [event for each in ranks for event in _positions(run, each)]
        # In a job that has begun to fail, the log knows better how a rank ended.
        if not any(isinstance(event, Exit | model.Signalled) for event in job.events):
            text = "has ended, and its torchrun goes on"
            job.events += [Exit(manifest, f"rank {n} {text}", n, code=0) for n in facts["exited"]]
    job.world = {rank.number for rank in run.ranks}
    # A rank that was not seen leaves room for doubt. But it may have logged a timeout elsewhere.
    timed_out = any(isinstance(e, Wait) and e.ended == "timeout" for e in job.events)
    job.visible = seen if timed_out else job.world
    job.world_is_stated, job.filtered, job.training, job.report = True, False, True, []
    job.hosts = {each.rank.number: each.rank.last("start")["host"] for each in ranks}
    states = dict.fromkeys(job.world, RankState("silent", "not found"))
    states |= dict.fromkeys(facts["exited"], RankState("finished", "finished"))
    states |= {each.rank.number: _state(each) for each in ranks}
    job.inspection = model.Inspection(
        moves=moves,
        all_nodes=facts["all_nodes"],
        unreachable=tuple(
            Event(manifest, why if name in why else f"{name}: {why}", host=name)
            for name, why in facts["unreachable"].items()
        ),
        absent=job.world - seen - set(facts["exited"]),
        launchers=tuple(_launchers(run)),
        states=states,
    )


def notes(run: Run) -> list[str]:
    """What the look could not see. The most pressing comes first."""
    facts, ranks = run.inspection or {}, watched_ranks(run)
    said = list(_why_unread(run, ranks))
    absent = {rank.number for rank in run.ranks if not rank.events} - set(facts["exited"])
    if absent and not facts["all_nodes"]:
        said.append(
            f"This machine does not run {name_ranks(absent)}. "
            "Read all nodes with --job or --cluster."
        )
    if facts["numbers_guessed"]:
        said.append("No variable numbers these ranks, so they are numbered in order of starting.")
    if job_moves(ranks):
        if is_lopsided(ranks) and not _shows_several_steps(run, ranks):
            said.append(
                "Some ranks waited far less than others, which may be a pause or a straggler. "
                "Watch several steps, with --watch-s."
            )
        elif not any(each.communicates for each in ranks):
            said.append("The ranks move, but none was seen in a collective.")
    elif ranks:
        silent_s = facts["log_silent_s"]
        log = "No log could be read" if silent_s is None else f"The log is {silent_s:,.0f} s old"
        said.append(
            f"{log}, and the ranks were watched for {facts['watch_s']} s. If a step or a save "
            "can take longer, look again with --watch-s."
        )
    return said


def _why_unread(run: Run, ranks: list[Watched]) -> Iterator[str]:
    errors: dict[str, list[int]] = {}
    for each in ranks:
        if not each.samples:
            scope = run.manifest["nodes"][each.rank.node]["ptrace_scope"]
            errors.setdefault(_advice(each.dumps[-1]["error"], scope), []).append(each.rank.number)
    for advice, numbers in errors.items():
        yield f"Only /proc was read of {name_ranks(numbers)}: {advice}"


def _advice(error: str | None, ptrace_scope: int) -> str:
    if "permission" not in str(error).lower():
        install = " Run `pip install py-spy` there." if "no py-spy" in str(error) else ""
        return f"{str(error).removeprefix('Error: ').rstrip('.')}.{install}"
    if ptrace_scope == 3:
        return (
            "kernel.yama.ptrace_scope is 3, so nobody may attach until the node reboots. Start the "
            "job with `runbook record`, which needs no such right."
        )
    yama = f"kernel.yama.ptrace_scope is {ptrace_scope}" if ptrace_scope else "attaching is refused"
    sysctl = ", or `sudo sysctl kernel.yama.ptrace_scope=0` there" if ptrace_scope else ""
    return (
        f"{yama}. On the node, run `sudo $(which runbook) inspect`{sysctl}. A container needs "
        "`--cap-add SYS_PTRACE`, and a pod SYS_PTRACE in `securityContext.capabilities.add`."
    )


def _of_this_attempt(events: list[Event], alive: set[int]) -> list[Event]:
    """If a log tells of the exit of a rank that lives, all up to there is an earlier attempt's."""
    ends: dict[str, int] = {}
    for event in events:
        if isinstance(event, Exit) and event.rank in alive:
            ends[event.moment.file] = max(ends.get(event.moment.file, 0), event.moment.line)
    return [
        event
        for event in events
        if event.moment.line > ends.get(event.moment.file, -1) and not isinstance(event, Snapshot)
    ]


def _positions(run: Run, watched: Watched) -> Iterator[Event]:
    motion = watched.motion
    where = _located(run, watched, watched.dumps[-1], watched.stack, motion.value)
    if motion is Motion.WAITING:
        yield Wait(**where, ended="not yet", ran_on=watched.waits_for_its_gpu)
    elif motion is not Motion.UNREAD:
        yield Snapshot(
            **where,
            of_hang=True,
            outside=watched.is_outside,
            stopped=motion is Motion.STOPPED,
            holds_gil=motion is Motion.HOLDS_GIL,
            exiting=stacks.in_exit(watched.stack),
        )
    for worker in watched.workers:
        words = f"its worker {worker.event['pid']} is {worker.motion.value}"
        yield WorkerSnapshot(**_located(run, watched, worker.event, worker.stack, words))


def _shows_several_steps(run: Run, ranks: list[Watched]) -> bool:
    watch_s = (run.inspection or {})["watch_s"]
    longest = max(each.longest_pause_s for each in ranks)
    return bool(watch_s >= SHORTEST_PACE_S and longest <= LONGEST_STEP * watch_s)


def _pace(run: Run, watched: Watched) -> model.Pace:
    share, samples = watched.waiting_share, watched.samples.total()
    words = f"waited in {share:.0%} of {samples} samples, and was mostly"
    where = _located(run, watched, watched.counters, watched.stack, words)
    return model.Pace(
        **where, steps=None, step_s=None, optimizes=True, samples=samples, waiting=share
    )


def _located(
    run: Run, watched: Watched, event: dict[str, Any], stack: Stack, words: str
) -> dict[str, Any]:
    """The fields of a `Located`."""
    number, source, place = watched.rank.number, watched.source(stack), stacks.location(stack)
    file = run.folder / f"events/rank{number}.jsonl"
    text = f"rank {number}: {words}" + f" at {place}" * bool(place) + f": {source}" * bool(source)
    moment = Moment(str(file), watched.rank.events.index(event) + 1)
    return {"moment": moment, "text": text, "rank": number, **locate(run, stack)}


def _state(watched: Watched) -> RankState:
    place = stacks.location(watched.stack) if watched.motion is not Motion.MOVING else ""
    words = "" if watched.motion is Motion.WAITING else watched.motion.value
    detail = " ".join(filter(None, [words, place and f"at {place}"]))
    return RankState(STATES.get(watched.motion, "running"), detail)


def _launchers(run: Run) -> Iterator[Snapshot]:
    """Each torchrun that has started no rank."""
    for node, facts in enumerate(run.manifest["nodes"]):
        file = run.folder / f"events/node{node}.jsonl"
        if lines := read_text(file).splitlines():
            stack = as_stack(json.loads(lines[-1])["stack"])
            where = f", in {stack[-1].function} ({PurePath(stack[-1].file).name})" if stack else ""
            text = f"torchrun on {facts['address']} has started no rank{where}"
            yield Snapshot(Moment(str(file), len(lines)), text, host=facts["address"], stack=stack)
