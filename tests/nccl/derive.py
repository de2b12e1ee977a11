"""Derive run folders with NCCL's behaviour from real gloo runs.

No GPU made these. Each function edits a gloo run to show one thing that NCCL's source says it does,
which recorded/ may lack: those runs are over sockets, and each race in them fell one way.
"""

import json
import shutil

from runbook.runs import Run

WATCHDOG_SLEEP_S = 2  # between a timeout and the abort, as the labs set it
OPERATIONS = {"barrier": "all_reduce_barrier"}
WATCHDOG_LOG = """\
[rank{rank}]:[E101 00:00:00.0 ProcessGroupNCCL.cpp:1] [Rank {rank}] Watchdog caught collective \
operation timeout: WorkNCCL(SeqNum={seq}, OpType={op}, NumelIn=1, NumelOut=1, Timeout(ms)={ms}) \
ran for {ms} milliseconds before timing out.
terminate called after throwing an instance of 'c10::DistBackendError'
""" + "".join(f"frame #{n}: <unknown function> + 0x0 (in libtorch_cuda.so)\n" for n in range(6))


class Derived:
    """A copy of a gloo run in which every rank that waited was aborted by NCCL's watchdog."""

    def __init__(self, source):
        self.source = source
        self.folder = source.folder.with_name(f"derived-from-{source.folder.name}")
        shutil.rmtree(self.folder, ignore_errors=True)
        shutil.copytree(source.folder, self.folder)
        self.events = {path.stem: _lines(path) for path in self.folder.glob("events/*.jsonl")}
        self.dumps = {rank.number: json.loads(rank.dump or "{}") for rank in source.ranks}
        for rank in source.ranks:
            if rank.stuck:
                self.abort_after_timeout(rank, self.last_wait(rank))

    def last_wait(self, rank):
        return [each for each in self.events[f"rank{rank.number}"] if each["kind"] == "wait"][-1]

    def abort_after_timeout(self, rank, wait):
        """The watchdog raises no exception in Python. It logs, sleeps, and aborts the process."""
        events = self.events[f"rank{rank.number}"]
        events[:] = [*(each for each in events if each["time"] < wait["time"]), wait]
        op, ms = wait["op"].replace("_", "").upper(), int(wait["timeout_s"] * 1000)
        log = WATCHDOG_LOG.format(rank=rank.number, seq=wait["seq"], op=op, ms=ms)
        (self.folder / f"logs/rank{rank.number}.log").write_text(log)
        (self.folder / f"logs/node{rank.node}.log").write_text("")  # it described gloo's ending
        (self.folder / f"stacks/rank{rank.number}.txt").write_text("Fatal Python error: Aborted\n")
        self.ends_at(rank, wait["since"] + wait["timeout_s"] + WATCHDOG_SLEEP_S)

    def ends_at(self, rank, time):
        node, pid = self.events[f"node{rank.node}"], rank.events[0]["pid"]
        node[:] = [each for each in node if (each["kind"], each.get("pid")) != ("gone", pid)]
        node.append({"time": time, "kind": "gone", "pid": pid})
        for each in node:
            if each["kind"] == "exit":
                each["time"] = max(each["time"], time + 0.1)

    def add(self, rank, time, kind, **facts):
        event = {"time": time, "kind": kind, **facts}
        self.events[f"rank{rank.number}"].append(event)
        return event

    def issue(self, rank, time, **changes):
        """The rank issues one more all_reduce, and waits in it."""
        entries = self.dumps[rank.number]["entries"]
        for entry in entries:
            entry |= {"retired": True, "state": "completed"}
        seq = entries[-1]["collective_seq_id"] + 1
        new = {"collective_seq_id": seq, "profiling_name": "gloo:all_reduce", "frames": []}
        new |= {"retired": False, "state": "scheduled", "time_created_ns": int(time * 1e9)}
        entries.append(entries[-1] | new | changes)
        self.add(rank, time + 0.1, "collectives", count=rank.collectives + 1)
        group, timeout_s = entries[-1]["process_group"][0], self.timeout_s
        facts = {"op": "all_reduce", "group": group, "seq": seq, "timeout_s": timeout_s}
        return self.add(rank, time + 0.2, "wait", since=time, stack=[], **facts)

    @property
    def timeout_s(self):
        return self.source.manifest["labels"]["parameters"]["timeout_s"]

    def save(self):
        for name, events in self.events.items():
            for event in events:
                if event["kind"] == "joined":
                    event["backend"] = "nccl"
                if event["kind"] == "wait":
                    event["op"] = OPERATIONS.get(event["op"], event["op"])
            lines = (json.dumps(each) + "\n" for each in sorted(events, key=lambda e: e["time"]))
            (self.folder / f"events/{name}.jsonl").write_text("".join(lines))
        for number, dump in self.dumps.items():
            for entry in dump.get("entries", []):
                op = entry["profiling_name"].partition(":")[2]
                entry["profiling_name"] = f"nccl:{OPERATIONS.get(op, op)}"
                entry["state"] = "completed" if entry["retired"] else entry["state"]
            (self.folder / f"dumps/rank{number}.json").write_text(json.dumps(dump) if dump else "")
        manifest = self.source.manifest | {"device": "cuda", "derived_from": "gloo"}
        (self.folder / "manifest.json").write_text(json.dumps(manifest))
        return Run(self.folder)


def _lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def watchdog_aborts(run):
    return Derived(run).save()


def collectives_return_at_once(run):
    """A rank's script runs on past its stuck call, finishes its step, and blocks further down."""
    derived = Derived(run)
    for rank in run.ranks:
        if rank.stuck and rank.steps > rank.steps_done:
            wait = derived.last_wait(rank)
            derived.add(rank, wait["since"] + 0.01, "step_done")
            wait["stack"] = [[rank.script, 1, "<module>"]]
    return derived.save()


def the_odd_call_ends_with_garbage(run):
    """Calls are never compared: the odd one takes the others' bytes, and its rank waits later."""
    derived = Derived(run)
    odd = run.ranks[run.manifest["labels"]["parameters"]["culprit"]]
    events, since = derived.events[f"rank{odd.number}"], odd.stuck.since
    events[:] = [each for each in events if each["time"] < since]
    derived.abort_after_timeout(odd, derived.issue(odd, since + 0.01))
    return derived.save()


def the_late_rank_arrives(run):
    """It comes while the watchdogs sleep, so the call finishes and every rank goes on."""
    derived = Derived(run)
    waiting = [rank for rank in run.ranks if rank.timed_out_in]
    late = run.ranks[run.manifest["labels"]["parameters"]["culprit"]]
    arrival = min(rank.failed_at for rank in waiting) + WATCHDOG_SLEEP_S / 2
    events = derived.events[f"rank{late.number}"]
    events[:] = [each for each in events if each["time"] < arrival]
    derived.issue(late, arrival)
    for rank in run.ranks:
        derived.add(rank, arrival + 0.3, "resume")
        derived.add(rank, arrival + 0.3, "step_done")
        derived.add(rank, arrival + 0.4, "collectives", count=waiting[0].collectives + 1)
        derived.dumps[rank.number] = {}  # as the probe leaves it once a rank has moved on
    (derived.folder / f"logs/rank{late.number}.log").write_text("ncclRemoteError: peer exited\n")
    (derived.folder / f"stacks/rank{late.number}.txt").write_text("Fatal Python error: Aborted\n")
    derived.ends_at(late, arrival + 2 * WATCHDOG_SLEEP_S)
    return derived.save()


def the_wait_comes_at_a_later_line(run):
    """In a job that finishes, `backward` returns at once. The rank waits when it needs the GPU."""
    derived = Derived(run)
    for rank in run.ranks:
        path = derived.folder / f"samples/rank{rank.number}.json"
        profile = json.loads(path.read_text()) if path.exists() else {"frames": [], "samples": []}
        profile["frames"].append([rank.script, 1, "<module>"])
        for sample in profile["samples"]:
            sample[2] = [len(profile["frames"]) - 1] if sample[1] else sample[2]
        path.write_text(json.dumps(profile))
        issued = None
        for event in derived.events[f"rank{rank.number}"]:
            if event["kind"] in ("loss", "computed"):
                issued = event["time"]
            elif event["kind"] == "step_done":
                event["time"] = issued + 0.001
    return derived.save()


def a_dead_peer_gives_only_a_timeout(run):
    """As over NVLink, where no connection closes, or after a power cut."""
    derived = Derived(run)
    lost = [rank for rank in run.ranks if run.was_killed(rank.node)]
    [dead] = lost or [run.ranks[run.manifest["labels"]["parameters"]["culprit"]]]
    died = dead.last("error").get("time") or dead.ended
    donor = next(dump for dump in derived.dumps.values() if dump)
    for rank in run.ranks:
        if rank is not dead:
            events = derived.events[f"rank{rank.number}"]
            kept = ("start", "joined", "collectives", "step", "step_done", "fetched")
            events[:] = [each for each in events if each["kind"] in kept and each["time"] < died]
            dump = derived.dumps[rank.number] or donor
            derived.dumps[rank.number] = json.loads(json.dumps(dump))
            entries = derived.dumps[rank.number]["entries"]
            del entries[-1]  # the call that failed on gloo
            derived.abort_after_timeout(rank, derived.issue(rank, died))
    return derived.save()
