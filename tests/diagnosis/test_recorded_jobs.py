"""Real gloo jobs with subgroups, pipelines, sharding and loaders, as `runbook record` runs them."""

import json
import textwrap
from xml.etree import ElementTree

import pytest

from runbook.cluster import Stop
from runbook.diagnosis import diagnose, render
from runbook.lessons import WITH_TORCH
from runbook.runs import Run
from runbook.views import positions, timeline, timeline_rows, wait_chart

from helpers import job, launch
from views.enlarge import enlarge

soak = pytest.mark.soak

START = """
x = torch.ones(4)
def mesh():
    rows = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    columns = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    return rows[rank // 2], columns[rank % 2]
def sharded():
    from torch.distributed.fsdp import fully_shard
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    for module in (*model, model):
        fully_shard(module)
    model(x).sum().backward()
    return model
def trainer():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    def step(batch=x):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return step
dist.barrier()
report("ready")
"""
DATA = b"""\
import threading, time, torch
class Rows(torch.utils.data.Dataset):
    def __init__(self, delay): self.delay = delay
    def __len__(self): return 20
    def __getitem__(self, index):
        time.sleep(self.delay)
        return torch.ones(4)
"""


def record(body, ranks, folder, hangs=True):
    """Run the job, and stop it once every rank has said where it stalls."""

    def stop_in_a_stall(run):
        ready = all(rank.last("ready") for rank in run.ranks)
        if hangs and ready and run.stalled and all(r.stall or r.ended for r in run.ranks):
            raise Stop

    # The kit keeps a copy of the modules of a job that names its original.
    options = {"env": {"RUNBOOK_ORIGINAL": ""}, "stall_s": 1.5 if hangs else 15, "grace_s": 3}
    folder.mkdir(exist_ok=True)
    made = job(START + textwrap.dedent(body), slots=(ranks,), imports=WITH_TORCH, **options)
    made.files["data.py"] = DATA
    return launch(made, folder, stop_in_a_stall)


def answer(run):
    diagnosis = diagnose(run)
    variant = diagnosis.findings[0].variant if diagnosis.cause else None
    return diagnosis.cause or diagnosis.status, variant, diagnosis.culprit_ranks


def case(name, ranks, expected, body, *marks):
    return pytest.param(body, ranks, expected, id=name, marks=marks)


HANGS = [
    case(
        "a barrier in `finally` hides one rank's error",
        3,
        ("rank-crash", "in-handler", [2]),
        """
        step = trainer()
        try:
            for label in range(4):
                step({0: x, 1: x}[label] if rank == 2 else x)
        finally:
            dist.barrier()
        """,
    ),
    case(
        "a hidden error is one that a page knows",
        2,
        ("disk-full", None, [1]),
        """
        step = trainer()
        try:
            step()
            with open("/dev/full" if rank else "/dev/null", "w") as metrics:
                metrics.write("loss")
            step()
        finally:
            dist.barrier()
        """,
    ),
    case(
        "all train inside one handler",
        3,
        ("slow-rank", None, [1]),
        """
        try:
            open("no-checkpoint")
        except FileNotFoundError:
            time.sleep(600 * (rank == 1))
            dist.barrier()
        """,
        soak,
    ),
    case(
        "a thread outlives the script",
        2,
        ("teardown", "lingering", [0]),
        """
        import threading
        if rank == 0:
            threading.Thread(target=threading.Event().wait).start()
        """,
    ),
    case(
        "every rank waits for a queue",
        2,
        ("silent-hang", "blocked", []),
        "import queue; queue.Queue().get()",
    ),
    case(
        "both receive first",
        2,
        ("p2p-deadlock", None, []),
        "dist.recv(x, 1 - rank)",
    ),
    case(
        "both wait for a request",
        2,
        ("p2p-deadlock", None, []),
        "dist.irecv(x, 1 - rank).wait()",
        soak,
    ),
    case(
        "a stage expects one micro-batch more",
        3,
        ("p2p-deadlock", "unanswered", []),
        """
        for _ in range(3 if rank == 2 else 2):
            if rank > 0: dist.recv(x, rank - 1)
            if rank < 2: dist.send(x, rank + 1)
        dist.barrier()
        """,
    ),
    case(
        "a stage ends while the next still receives",
        2,
        ("p2p-deadlock", "unanswered", []),
        "if rank == 1: dist.recv(x, 0)",
        soak,
    ),
    case(
        "a busy rank that nobody waits for",
        4,
        ("slow-rank", None, [1]),
        """
        tp, dp = mesh()
        if rank == 0: dist.all_reduce(x, group=tp)
        time.sleep(600)
        """,
        soak,
    ),
    case(
        "one rank of a mesh makes a call alone",
        4,
        ("collective-mismatch", "rank-test", [0]),
        """
        tp, dp = mesh()
        if rank == 0:
            dist.barrier()
        dist.all_reduce(x, group=tp)
        dist.all_reduce(x, group=dp)
        """,
    ),
    case(
        "two groups used in opposite orders",
        2,
        ("group-order", "used", []),
        """
        groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
        for group in groups[:: -1 if rank else 1]:
            dist.all_reduce(x, group=group)
        """,
        soak,
    ),
    case(
        "a group that only its members make",
        3,
        ("group-order", None, []),
        """
        if rank < 2:
            dist.new_group([0, 1])
        dist.new_group([1, 2])
        dist.barrier()
        """,
    ),
    case(
        "a rank that is late for new_group",
        3,
        ("slow-rank", None, [2]),
        """
        if rank == 2: time.sleep(600)
        dist.new_group([1, 2])
        dist.barrier()
        """,
        soak,
    ),
    case(
        "a distributed checkpoint on rank 0",
        2,
        ("rank0-only-save", "distributed-checkpoint", [0]),
        """
        import torch.distributed.checkpoint as dcp
        if rank == 0:
            dcp.save({"x": x}, checkpoint_id="saved")
        dist.barrier()
        """,
        soak,
    ),
    case(
        "a full state on rank 0",
        2,
        ("rank0-only-save", "full-state", [0]),
        """
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
        model = sharded()
        if rank == 0:
            get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        dist.barrier()
        """,
        soak,
    ),
    case(
        "a full tensor on one rank",
        2,
        ("collective-mismatch", "sharded-tensor", [1]),
        """
        model = sharded()
        if rank == 1:
            print(model[0].weight.full_tensor() + 1)
        dist.barrier()
        """,
        soak,
    ),
    case(
        "rank 0 runs out of batches",
        2,
        ("final-step-timeout", None, [0]),
        """
        step = trainer()
        for _ in range(3 + rank): step()
        dist.barrier()
        """,
        soak,
    ),
    case(
        "one rank stops on its own loss",
        2,
        ("collective-mismatch", "stopped-alone", [1]),
        """
        step = trainer()
        for loss in (3, 2 - rank, 2):
            if loss < 2: break
            step()
        dist.barrier()
        """,
        soak,
    ),
    case(
        "only the last stage reduces its loss",
        2,
        ("collective-mismatch", "rank-test", [1]),
        """
        stage = rank
        if stage == 0:
            dist.recv(x, 1)
        if stage == 1:
            dist.all_reduce(x)
        """,
        soak,
    ),
    case(
        "every rank's worker is stuck",
        2,
        ("dataloader-worker", "stuck-at-a-line", []),
        """
        import data
        next(iter(torch.utils.data.DataLoader(data.Rows(600), num_workers=1)))
        """,
        soak,
    ),
    case(
        "a read that blocks, with no workers",
        2,
        ("slow-rank", "data", [1]),
        """
        import data
        next(iter(torch.utils.data.DataLoader(data.Rows(600 * rank))))
        dist.barrier()
        """,
        soak,
    ),
]


@pytest.mark.parametrize(("body", "ranks", "expected"), HANGS)
def test_a_hang_gets_its_own_cause_and_no_innocent_rank(tmp_path, body, ranks, expected):
    run = record(body, ranks, tmp_path)
    assert answer(run) == expected
    if run.state == "stopped":
        assert "SIGTERM" not in json.dumps(render.as_json(diagnose(run))) + positions.as_text(run)


STUCK_STAGE = """
    pp, dp = mesh()
    if rank == 2: __import__("threading").Event().wait()  # <b>&
    dist.recv(x, rank - 1, group=pp) if rank % 2 else dist.send(x, rank + 1, group=pp)
    dist.all_reduce(x, group=dp)
"""


@pytest.mark.parametrize("world", [32, pytest.param(1024, marks=soak)])
def test_a_large_mesh_is_drawn_as_four_groups_that_lead_to_the_stuck_stage(tmp_path, world):
    real = record(STUCK_STAGE, 4, tmp_path / "real")
    assert answer(real) == ("slow-rank", "blocked", [2])
    assert [row.rank for row in timeline_rows.rank_rows(real)] == [0, 1, 2, 3]

    run, odd = enlarge(real.folder, tmp_path / "large", world)
    assert answer(run) == ("slow-rank", "blocked", [odd])
    rest = world // 2 - 1
    rows = [(row.rank, row.count) for row in timeline_rows.rank_rows(run)]
    assert rows == [(odd, 1), (odd + 1, 1), (0, rest), (1, rest)]
    assert int(ElementTree.fromstring(timeline.svg(run)).get("height")) < 400
    found = positions.positions(run)
    assert wait_chart.arrows(found) == [(1, 0), (2, 0), (3, 1)]
    words = list(ElementTree.fromstring(wait_chart.svg(found)).itertext())
    assert f"they wait for rank {odd + 1}" in words and found[0].script_line in words


def test_a_stuck_worker_is_shown_at_its_line_in_the_users_module(tmp_path):
    body = """
        import data
        for batch in torch.utils.data.DataLoader(data.Rows(600 * rank), num_workers=1):
            dist.all_reduce(x)
    """
    run = record(body, 2, tmp_path)
    assert answer(run) == ("dataloader-worker", "stuck-at-a-line", [1])
    assert diagnose(run).findings[0].location == "data.py:6"
    assert "its loader's worker: data.py:6: time.sleep(self.delay)\n" in positions.as_text(run)


SLOW_DATA = """
    import data
    step = trainer()
    for batch in torch.utils.data.DataLoader(data.Rows(0.2 if rank == 1 else 0)):
        step(batch)
"""


def test_a_straggler_is_named_with_what_it_does_and_costs(tmp_path):
    run = record(SLOW_DATA, 2, tmp_path, hangs=False)
    assert run.finished and answer(run) == ("straggler", "data", [1])
    best = diagnose(run).findings[0]
    assert best.reason.startswith("Rank 1 loads data; the others wait ")
    assert best.location == "data.py:6"

    # Under NCCL the others wait at a later line of their own, with the collective still pending.
    events, samples = run.folder / "events/rank0.jsonl", run.folder / "samples/rank0.json"
    events.write_text(events.read_text().replace('"gloo"', '"nccl"'))
    profile = json.loads(samples.read_text())
    profile["frames"] = [[run.ranks[0].script, 1, "<module>"]] * len(profile["frames"])
    samples.write_text(json.dumps(profile))
    assert answer(Run(run.folder)) == ("straggler", "data", [1])

    # There, a rank that is in its forward pass with nothing pending may hold nobody up.
    samples = run.folder / "samples/rank1.json"
    profile = json.loads(samples.read_text())
    profile["frames"] = [[run.ranks[1].script, 1, "forward"]] * len(profile["frames"])
    samples.write_text(json.dumps(profile))
    assert answer(Run(run.folder)) == ("clean", None, [])


PIPELINE = """
    pp, dp = mesh() if dist.get_world_size() == 4 else (None, None)
    optimizer = torch.optim.SGD([torch.nn.Parameter(x)], 0.1)
    for _ in range(25):
        dist.recv(x, rank - 1, group=pp) if rank % 2 else dist.send(x, rank + 1, group=pp)
        time.sleep({})
        dist.all_reduce(x, group=dp)
        optimizer.step()
        dist.barrier()
"""
PAUSES = """
    step = trainer()
    for number in range(1, 41):
        step()
        if number % 10 == 0 and rank == 0: time.sleep(0.8)
"""
CLEAN = ("clean", None, [])


@pytest.mark.parametrize(
    ("body", "ranks", "expected"),
    [
        case("a heavy last stage", 2, CLEAN, PIPELINE.format("0.12 * rank")),
        case("two such pipelines", 4, CLEAN, PIPELINE.format("0.15 * (rank % 2)"), soak),
        case(
            "one replica of a stage is slow",
            4,
            ("straggler", None, [3]),
            PIPELINE.format("0.3 * (rank == 3)"),
            soak,
        ),
        case("rank 0 evaluates now and then", 2, CLEAN, PAUSES),
    ],
)
def test_only_ranks_with_the_same_work_are_compared(tmp_path, body, ranks, expected):
    run = record(body, ranks, tmp_path, hangs=False)
    assert run.finished and answer(run) == expected


@pytest.mark.parametrize(
    ("body", "ranks", "expected"),
    [
        case(
            "one bad batch",
            3,
            ("nan-loss", "one-batch", [1]),
            """
            step = trainer()
            for number in range(5): step(x / 0 if (number, rank) == (2, 1) else x)
            """,
        ),
        case(
            "one bad batch among accumulated ones",
            2,
            ("nan-loss", "one-batch", [1]),
            """
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            for number in range(1, 11):
                model(x / 0 if (number, rank) == (3, 1) else x).square().mean().backward()
                if number % 5 == 0: optimizer.step()
            """,
            soak,
        ),
        case(
            "a loss that explodes overflows on some rank first",
            2,
            ("nan-loss", "exploded", []),
            """
            step = trainer()
            for number in range(40): step(x * 100 * (1 + 99 * rank))
            """,
            soak,
        ),
        case(
            "an overflow that is skipped",
            1,
            CLEAN,
            """
            weight = torch.ones(1, requires_grad=True)
            for scale in (1, float("inf"), 1): (weight * scale).sum().backward()
            """,
        ),
    ],
)
def test_the_first_nan_of_a_job_that_prints_no_loss(tmp_path, body, ranks, expected):
    run = record(body, ranks, tmp_path, hangs=False)
    diagnosis = diagnose(run)
    assert run.finished and answer(run) == expected
    if expected == CLEAN:
        assert diagnosis.notes == (
            "The loss of rank 0 was inf at backward pass 2, and later finite again.",
        )
    elif expected[2]:
        assert "at backward pass 3, on rank 1." in diagnosis.findings[0].reason


def test_the_kits_own_sigterm_suggests_no_crash(tmp_path):
    def stop_once_ready(run):
        if all(rank.last("ready") for rank in run.ranks):
            raise Stop

    run = launch(job(START + "time.sleep(600)", slots=(2,)), tmp_path, stop_once_ready)
    assert "closing signal SIGTERM" in run.node_log(0)
    diagnosis = diagnose(run)
    assert (diagnosis.status, diagnosis.findings) == ("unknown", ())
