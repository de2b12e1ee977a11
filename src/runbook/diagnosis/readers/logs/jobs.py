"""Tell the jobs among some logs apart, and each job's attempts."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from runbook.diagnosis.model import YEAR, Exit, JobState, Progress, Raised, before
from runbook.diagnosis.readers.logs.attempt import Attempt, Log, Written
from runbook.diagnosis.readers.logs.ranks import job_state

APART_S = 600  # logs that are further apart than this in time are not of one job

# slurm-81.out, slurm-81_3.out, train-4410021.err, train.o4410021, submitit's 4410021_0_log.out
_JOB_ID = re.compile(
    r"slurm[-_](\d+(?:_\d+)?)(?:[-.][^/]*)?$|[-_./](\d{5,9})\.(?:out|err)$|\.[oe](\d{4,9})$"
    r"|(?:^|/)(\d{4,9})_\d+_log\.(?:out|err)$"
)
_ATTEMPT = re.compile(r"(?:^|/)attempt_(\d{1,6})/")  # torchrun's --log-dir


class Job(NamedTuple):
    name: str  # its first file
    attempts: list[JobState]  # oldest first


def jobs_in(logs: Sequence[Log], one_job: bool = False) -> list[Job]:
    """Oldest first, as far as their names and times tell."""
    if not logs:
        return [Job("", [JobState()])]
    if one_job:
        return [Job("", [_state(list(logs), 1)])]
    groups = _by_job_id(logs)
    if len(groups) == 1 and _are_whole_jobs(logs):
        groups = [[log] for log in sorted(logs, key=lambda log: (log.began or (0,), log.file))]
    return [Job(min(log.file for log in group), _attempts(group)) for group in groups if group]


def _by_job_id(logs: Sequence[Log]) -> list[list[Log]]:
    groups = defaultdict(list)
    for log in logs:
        named = _JOB_ID.search(log.file)
        groups[next(filter(None, named.groups())) if named else ""].append(log)
    unnamed = groups.pop("", [])
    if len(groups) < 2 or "0" in groups:  # no job is 0, so those numbers count nodes or tasks
        return [list(logs)]
    # A file with no id cannot be placed, so it goes with the newest job.
    *older, newest = (groups[job] for job in sorted(groups, key=lambda job: (len(job), job)))
    return [*older, newest + unnamed]


def _are_whole_jobs(logs: Sequence[Log]) -> bool:
    """Whether no two of these can be of one job."""
    if not 1 < len(logs) <= 64 or any(_ATTEMPT.search(log.file) for log in logs):
        return False
    return all(_exclude_each_other(*pair) for pair in combinations(logs, 2))


def _exclude_each_other(one: Log, other: Log) -> bool:
    """A launcher reports a rank's end once, and a job's ranks train at the same time."""
    ends = [
        {w.rank: e.pid for e, w in log.attempts[-1] if isinstance(e, Exit) and w.rank is not None}
        for log in (one, other)
    ]
    if any(ends[0][rank] != ends[1][rank] for rank in ends[0].keys() & ends[1].keys()):
        return True
    return _ended_before(one, other) or _ended_before(other, one)


def _ended_before(one: Log, other: Log) -> bool:
    times = [event.moment.time for event, _ in one.attempts[-1] if event.moment.time]
    trained = all(any(isinstance(e, Progress) for e, _ in log.attempts[-1]) for log in (one, other))
    if not (trained and times and other.began and other.began.period == YEAR):
        return False
    return all((time.until(other.began) or 0) > APART_S for time in times)


def _attempts(logs: list[Log]) -> list[JobState]:
    numbered = defaultdict(list)
    for log in logs:
        folder = _ATTEMPT.search(log.file)
        numbered[int(folder[1]) if folder else -1].append(log)
    shared = numbered.pop(-1, [])
    if len(numbered) > 1:
        *earlier, last = (numbered[number] for number in sorted(numbered))
        return [*(_state(group, 1) for group in earlier[-3:]), _state(last + shared, 1)]
    most = max(len(log.attempts) for log in logs)
    return [_state(logs, back) for back in range(most, 0, -1)]


def _state(logs: list[Log], back: int) -> JobState:
    """The attempt that is `back` from the end. A file that shows no restart is cut by the time."""
    restarted = [log for log in logs if len(log.attempts) > 1]
    attempts = [log.attempts[-back] for log in restarted if len(log.attempts) >= back]
    written = [each for attempt in attempts for each in attempt]
    whole = [log.attempts[0] for log in logs if len(log.attempts) == 1]
    if back == 1:
        written += [each for attempt in whole for each in attempt if _is_since(each, attempts)]
    writers = {writer for attempt in attempts + whole for writer in attempt.writers}
    state = job_state(logs, written, writers)
    if restarted:
        untimed = (e for e, _ in written if isinstance(e, Raised) and not e.moment.time)
        state.unplaced = {e.moment.file for e in untimed} & {attempt.file for attempt in whole}
    return state


def _is_since(written: Written, attempts: list[Attempt]) -> bool:
    launches = [attempt.launch for attempt in attempts if attempt.launch]
    return not (launches and all(before(written.event, launch) for launch in launches))
