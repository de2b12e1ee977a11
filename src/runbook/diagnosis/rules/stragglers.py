"""Rules for a job that works, but at the pace of its slowest rank."""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import median, median_low

from runbook.diagnosis import stacks
from runbook.diagnosis.candidates import Basis, Candidate, Job, rule
from runbook.diagnosis.model import Grouped, JobState, Pace, Progress, ranks_of
from runbook.diagnosis.result import Confidence, name_ranks

FEWEST_SAMPLES = 12
# What a straggler must cost the others in each step. Less may be the scheduler's doing.
LEAST_SHARE, LEAST_S = 0.25, 0.02
COSTLY_S = 0.25  # of waiting for data, in a step of any length
STANDARD_ERRORS = 4  # so that not one of a thousand equal ranks is named by chance
PIPELINE_TRANSFERS = 5
SLOWER = 5  # times the others' time for a batch. Logs give few steps, so it must be plain
ON_GPU = stacks.Activity("compute", "computes on its GPU")
READ_THE_LINE = "Read the code at that line: what makes it slower on this rank?"


@rule()
def straggler(job: Job) -> Iterator[Candidate]:
    """Step after step, some ranks work while ranks with the same task wait."""
    if job.timeline.died:
        return
    slow: dict[Pace, list[Pace]] = {}
    for peers in _peers(job.state):
        typical = sorted(peers, key=lambda pace: pace.waiting)[len(peers) // 2]
        behind = [pace for pace in peers if _holds_up(pace, typical)]
        held_up = [pace for pace in peers if not _holds_up(pace, typical)]
        slow |= dict.fromkeys(behind, held_up)
    if not slow:
        return
    worst = min(slow, key=lambda pace: pace.waiting)
    others, activity = slow[worst], ON_GPU if worst.on_gpu else stacks.activity(worst.stack)
    lost = median(pace.waiting for pace in others) - worst.waiting
    everyone = len(ranks_of([*slow, *others])) == len(job.state.world)
    who = "the others" if everyone else f"its peers ({name_ranks(ranks_of(others))})"
    reason = f"Rank {worst.rank} {activity.words}; {who} wait {lost:.0%} of each step."
    if worst.step_s:
        lost_s = lost * worst.step_s
        reason += f" A step takes {worst.step_s:.2f} s, of which about {lost_s:.2f} s is lost to "
        reason += "that rank."
    if len(slow) > 1:
        reason += f" Slow too: {name_ranks(ranks_of(slow) - {worst.rank or 0})}."
    yield Candidate(
        "straggler",
        "likely",
        Basis.COMPARISON,
        reason,
        [worst.evidence, others[0].evidence],
        ranks_of(slow),
        variant=activity.name,
        location=stacks.location(worst.stack),
        check=READ_THE_LINE if worst.stack else "",
    )


@rule()
def slow_to_load(job: Job) -> Iterator[Candidate]:
    """Each rank logs its time for a batch, and a few take far longer in all of the last steps."""
    if job.timeline.died or job.state.recording:
        return
    timed: dict[int, list[Progress]] = defaultdict(list)
    for step in job.state.all(Progress):
        if step.rank is not None and step.data_s is not None:
            timed[step.rank].append(step)
    times = {rank: [s.data_s or 0 for s in steps] for rank, steps in timed.items() if steps[1:]}
    if len(times) < 2:
        return
    usual = median_low(map(median, times.values()))
    slow = {rank for rank, own in times.items() if min(own) >= max(SLOWER * usual, LEAST_S)}
    if not slow:
        return
    worst = max(sorted(slow), key=lambda rank: median(times[rank]))
    last, data_s = timed[worst][-1], median(times[worst])
    step_s = last.step_s or _by_the_clock(timed[worst][0], last)
    if step_s and data_s - usual < LEAST_SHARE * step_s:
        return
    reason = f"Rank {worst} takes {data_s:.3g} s to get a batch, and the others {usual:.3g} s."
    evidence = [last.evidence, timed[min(times.keys() - slow)][-1].evidence]
    # With no time for the whole step, nothing shows what that costs.
    confidence: Confidence = "likely" if step_s or data_s >= COSTLY_S else "possible"
    yield Candidate(
        "straggler", confidence, Basis.COMPARISON, reason, evidence, slow, variant="data"
    )


def _by_the_clock(first: Progress, last: Progress) -> float | None:
    """The seconds of a step, from the time stamps of two."""
    if not (first.moment.time and last.moment.time) or first.done is None or last.done is None:
        return None
    seconds, steps = first.moment.time.until(last.moment.time), last.done - first.done
    return seconds / steps if seconds and steps > 0 else None


def _peers(state: JobState) -> Iterator[list[Pace]]:
    """The sets of ranks that do the same work, and so should take equally long."""
    paces = {
        pace.rank: pace
        for pace in state.all(Pace)
        if pace.steps is None or pace.steps >= Pace.FEWEST_STEPS
        if pace.samples >= FEWEST_SAMPLES
    }
    # Beside ranks that train, one with no optimizer serves or evaluates.
    if any(pace.optimizes for pace in paces.values()):
        paces = {rank: pace for rank, pace in paces.items() if pace.optimizes}
    for members in _replicas(state):
        if len(peers := [paces[rank] for rank in members if rank in paces]) > 1:
            yield peers


def _replicas(state: JobState) -> list[tuple[int, ...]]:
    """A pipeline's stages differ by design. Only a group that spans pipelines joins like ranks."""
    groups = state.all(Grouped)
    pipelines = {group.members for group in groups if group.transfers >= PIPELINE_TRANSFERS}
    if not pipelines:
        return [tuple(sorted(state.world))]
    pipelines_of = defaultdict(set)
    for number, members in enumerate(pipelines):
        for rank in members:
            pipelines_of[rank].add(number)
    replicas = []
    for members in sorted({group.members for group in groups}):
        spanned = [number for rank in members for number in pipelines_of[rank]]
        if len(spanned) == len(set(spanned)) and all(pipelines_of[rank] for rank in members):
            replicas.append(members)
    return replicas


def _holds_up(pace: Pace, typical: Pace) -> bool:
    lost, share = typical.waiting - pace.waiting, (typical.waiting + pace.waiting) / 2
    error = math.sqrt(share * (1 - share) * (1 / pace.samples + 1 / typical.samples))
    is_costly = pace.step_s is None or lost * pace.step_s >= LEAST_S
    return lost >= max(LEAST_SHARE, STANDARD_ERRORS * error) and is_costly
