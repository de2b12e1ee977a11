"""What proves that DataLoader workers import the script again, and what proves the fix."""

import dataclasses

from runbook.cluster import Job
from runbook.errors import BadInput, CannotRun
from runbook.lessons import (
    Lab,
    Preparation,
    SameTraining,
    Settings,
    Setup,
    choice,
    endings,
    integer,
    require,
    require_finished,
    require_same_weights,
    require_steps,
)
from runbook.runs import Run

ITEMS, STEPS = 64, 16
IMPORT_S = 20  # for one worker, on a busy core


def launch_as_flyte(job: Job, settings: Settings) -> Job:
    if settings["flyte"] and settings["rendezvous"] != "c10d":
        raise BadInput("Flyte has no rendezvous but c10d. For another, use flyte=false.")
    return dataclasses.replace(
        job,
        launcher="launch_flyte.py" if settings["flyte"] else "launch.py",
        count_imports_of="deepspeed",
        memory_limit_mib=settings["memory_limit_mib"],
        deadline_s=job.deadline_s + IMPORT_S * sum(job.slots) * settings["workers"],
    )


def prepare(setup: Setup) -> Preparation:
    if setup.settings["flyte"] and (lack := ask(setup, "find_flyte.py", "flyte")):
        raise CannotRun(
            f"flyte=true needs the `flyte` extra, and {lack}. Install it with "
            "`pip install '.[flyte]'` in a checkout, or on a cluster's nodes with "
            "`pip install flytekitplugins-kfpytorch`. Flyte needs Python 3.10 to 3.12."
        )
    if setup.settings["rendezvous"] == "etcd" and (lack := ask(setup, "etcd_server.py", "etcd")):
        note = f"This run uses static rendezvous in place of etcd, because {lack}."
        return Preparation(flags={"rendezvous": "static"}, note=note)
    return Preparation()


def ask(setup: Setup, script: str, needed: str) -> str | None:
    """What `script` finds lacking. It runs on the nodes, since it is they that need it."""
    job = dataclasses.replace(setup.job("broken.py"), launcher=script)
    run = setup.launch(job, f"find-{needed}")
    lacking = [node for node, code in enumerate(run.manifest["exit_codes"]) if code]
    return run.node_log(lacking[0]).strip() if lacking else None


def prove_broken(run: Run, _: Setup) -> str:
    importers = {(each.node, each.pid) for each in run.imports if each.role == "worker"}
    if not importers and run.state == "memory" and any(rank.ended_in_spawn for rank in run.ranks):
        return (
            f"The lab stopped the job at {run.peak.pss_mib():,} MiB, while the ranks were still "
            "copying their dataset for their first spawned workers."
        )
    require(importers, f"No DataLoader worker imported DeepSpeed: {endings(run)}")
    seen = f"{len(run.ranks)} rank(s) imported DeepSpeed, and so did {len(importers)} worker(s)."
    if killed := [node for node in range(len(run.slots)) if run.ending(node) == "OOMKilled"]:
        return (
            f"{seen} The kernel ended the job at a pod's memory limit: Kubernetes reports "
            f"{len(killed)} of {len(run.slots)} pod(s) as OOMKilled."
        )
    if run.state == "memory":
        return (
            f"{seen} The lab stopped the job at {run.peak.pss_mib():,} MiB, as the kernel would "
            "have stopped a pod at its limit."
        )
    require_finished(run)
    require(servers(run) <= importers, "The processes that imported it did not serve the batches.")
    return f"{seen} Memory peaked at {run.peak.pss_mib():,} MiB."


def prove_fixed(run: Run, _: Setup) -> str:
    require_steps(run, STEPS)
    for rank in run.ranks:
        items = sorted(item for batch in rank.reports("served") for item in batch["items"])
        require(items == list(range(ITEMS)), f"Rank {rank.number} did not read each item once.")
    digest = require_same_weights(run)
    roles = [each.role for each in run.imports]
    # Some process must have been seen to import it, or a count of none would prove nothing.
    require({"rank", "launcher"} & set(roles), "The probe saw no import at all.")
    require("worker" not in roles, f"{roles.count('worker')} worker(s) still imported DeepSpeed.")
    return (
        f"{len(servers(run))} process(es) served the whole epoch, and no worker imported "
        f"DeepSpeed. Memory peaked at {run.peak.pss_mib():,} MiB, and the ranks ended on identical "
        f"weights (SHA-256 {digest[:12]})."
    )


def servers(run: Run) -> set[tuple[int, int]]:
    return {(rank.node, batch["pid"]) for rank in run.ranks for batch in rank.reports("served")}


LAB = Lab(
    title="DeepSpeed starts again and again, and memory runs out",
    own_parameters=(
        choice("rendezvous", "c10d", ["c10d", "etcd", "static"]),
        choice("start_method", "spawn", ["spawn", "fork"]),
        integer("workers", 4, 1, STEPS),
        integer("dataset_mib", 64, 1, 1024),
        integer("memory_limit_mib", 5400, 100, 2**24),
        choice("flyte", False, [False, True]),
    ),
    slots=(1, 1),
    take=lambda offered: (1,) * min(len(offered), 2),  # which fits the memory limit
    min_ranks=1,
    env={"TORCHDYNAMO_DISABLE": "1"},  # saves each rank the import of a compiler that it never uses
    imports=("deepspeed",),
    prepare=prepare,
    adapt=launch_as_flyte,
    compare=SameTraining(),
    prove_broken=prove_broken,
    prove_fixed=prove_fixed,
    solution="Tell the loader how to start its workers, whatever the launcher did.",
    hints=(
        "The workers inherit their start method. Can this script choose one for them?",
        "A forked worker imports nothing. So does a loader that has no workers.",
        "DataLoader takes `multiprocessing_context='fork'`.",
    ),
)
