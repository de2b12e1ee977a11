"""The rule for Flight Recorder dumps: put the wait graph's answer into words and pages."""

from collections.abc import Iterator

from runbook.diagnosis.candidates import Basis, Candidate, Job, rule
from runbook.diagnosis.model import Exit, Issued, Signalled, ranks_of
from runbook.diagnosis.result import name_ranks
from runbook.diagnosis.rules.waits import from_stall

MISMATCH = ("collective-mismatch",)
# For each way that a hang can end: what to say of the culprits, and the pages, best first.
CAUSES: dict[str, tuple[str, tuple[str, ...]]] = {
    "absent": (
        "The waits end at {culprits}, which never issued the collective that others wait in.",
        ("slow-rank", "rank-crash", "final-step-timeout"),
    ),
    "stalled": (
        "The GPU of {culprits} never finished a collective that its peers did.",
        # A fault or a hung kernel: the dumps tell where, and not why.
        ("collective-timeout", "gpu-hardware", "cuda-error"),
    ),
    "no-dump": (
        "Every wait leads to {culprits}, for which there is no dump.",
        ("rank-crash", "slow-rank"),
    ),
    "other-operation": ("The ranks issued different operations under one number.", MISMATCH),
    "other-sizes": ("The ranks issued one operation with different shapes or types.", MISMATCH),
    "other-group": (
        "The ranks wait for each other in different process groups.",
        (*MISMATCH, "group-order"),
    ),
    "p2p-deadlock": ("The ranks wait for each other's sends and receives.", ("p2p-deadlock",)),
    "group-order": ("The ranks made their process groups in different orders.", ("group-order",)),
    "first-collective": (
        "Every rank issued the group's first collective, and it never finished.",
        ("network-interface", "gpu-p2p", "collective-timeout"),
    ),
    "all-arrived": (
        "Every rank issued the collective, and still it did not finish.",
        ("collective-timeout", "network-interface", "gpu-hardware"),
    ),
}


@rule()
def wait_graph(job: Job) -> Iterator[Candidate]:
    """Follow the dumps' waits, across process groups, to the ranks that wait for nobody."""
    hang, stall = job.state.hang, job.stall
    if not hang or not stall:
        return
    words, (page, *others) = CAUSES[hang.cause]
    # The probe's events tell more of a rank that is in no collective than its dump does.
    # And gloo's dumps leave out a member that has yet to use a group.
    incomplete = hang.cause == "first-collective" and (stall.awaited or stall.late)
    if job.state.recording and (hang.cause in ("absent", "no-dump", "all-arrived") or incomplete):
        return
    culprits = hang.culprit_ranks
    if hang.cause == "no-dump" and _had_to_be_stopped(job, culprits):
        words += " It was still there when its launcher stopped it."
        page, others = "slow-rank", ["rank-crash"]
    last_calls = [e for e in job.state.all(Issued) if e.rank in culprits and e.group == "any"]
    waits = [stall.waiting[wait.ranks[0]] for wait in hang.waits if wait.ranks[0] in stall.waiting]
    evidence = [event.evidence for event in (*last_calls[:2], *waits[:2])]
    reason = words.format(culprits=name_ranks(culprits))
    candidate = from_stall(stall, page, "likely" if hang.sure else "possible", reason, evidence)
    candidate.culprits = culprits
    if page == "collective-timeout":
        candidate.check = "On those ranks' nodes, run `dmesg -T | grep -i xid`, and test the links."
    elif page == "collective-mismatch":
        candidate.check, candidate.explains = "", ("slow-rank",)
    elif page == "rank-crash":
        candidate.check = "Read the end of that rank's own log, and its node's `dmesg -T`."
    yield candidate
    for other in others:
        yield Candidate(other, "possible", Basis.HINT, "The dumps fit this too.", (), culprits)


def _had_to_be_stopped(job: Job, ranks: list[int]) -> bool:
    """torchrun signals only the ranks that are alive."""
    pids = {stop.pid for stop in job.state.all(Signalled)}
    return ranks_of(ended for ended in job.state.all(Exit) if ended.pid in pids) >= set(ranks)
