"""Rules for the rank that went away, where only the others' errors tell of it."""

from collections.abc import Iterator, Sequence

from runbook.diagnosis.candidates import Basis, Candidate, Job, rule
from runbook.diagnosis.model import Event, Exit, Progress, Raised, Wait, earliest, ranks_of
from runbook.diagnosis.result import name_ranks
from runbook.diagnosis.rules import quotes
from runbook.diagnosis.rules.waits import shown


@rule()
def all_others_lost_it(job: Job) -> Iterator[Candidate]:
    """It is for launchers that name no rank, like DeepSpeed's. torchrun's report tells more."""
    state = job.state
    by_torchrun = any(ended.pid for ended in state.all(Exit))
    if job.stall or by_torchrun:
        return
    closed = [wait for wait in state.all(Wait) if wait.peer_closed]
    whole = state.world_is_stated and job.timeline.died
    lost = closed if closed and whole else _lost_one_that_logged(job)
    if not lost or len(gone := state.world - ranks_of(lost)) != 1:
        return
    first = earliest(lost)
    reason = f"Every rank but {name_ranks(gone)} lost a peer, so that is the one that went away."
    yield Candidate(
        "rank-crash",
        "likely",
        Basis.EXIT_CODE,
        reason,
        [first.evidence, shown(first)],
        gone,
        first,
        variant="peer-gone",
    )


def _lost_one_that_logged(job: Job) -> Sequence[Event]:
    """NCCL's words also fit a broken link, but a rank that logs its steps would report that too."""
    echoes = (m for m in job.state.matches("echo") if m.signature.variant == "peer-gone")
    lost = [match for match in echoes if not job.timeline.outlived(match)]
    all_logged = job.state.world <= ranks_of(job.state.all(Progress))
    return lost if all_logged and len(ranks_of(lost)) > 1 else []


@rule(explains=("slow-rank",))
def left_a_monitored_barrier(job: Job) -> Iterator[Candidate]:
    """The barrier words it as a timeout even if the rank's connection closed."""
    for raised in job.state.all(Raised):
        late = (match for match in raised.matches if match.signature.page == "slow-rank")
        gone = {rank for match in late for rank in match.accused}
        closed = [match for match in raised.matches if match.signature.variant == "peer-gone"]
        if gone and closed:
            yield Candidate(
                "rank-crash",
                "likely",
                Basis.EXIT_CODE,
                f"A monitored barrier lost its connection to {name_ranks(gone)}.",
                [raised.evidence, closed[0].evidence, *quotes.quoted(raised)],
                gone,
                raised,
                variant="peer-gone",
                outlived=job.timeline.outlived(raised),
            )
