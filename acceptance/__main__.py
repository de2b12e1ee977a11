"""Run the stages of an acceptance: a smoke test, the labs, and then the notebooks."""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from runbook.cluster import DEVICES, SHARED
from runbook.cluster.agent import facts
from runbook.errors import CannotRun, RunbookError
from runbook.lessons.catalog import all_labs

from acceptance import evidence
from acceptance.report import Report, Result, describe_machine
from acceptance.smoke import smoke_test

ROOT = Path(__file__).parents[1]
LABS = {lab.id: lab for lab in all_labs(ROOT)}
# The longest first, so that side by side they end at about the same time.
FOUNDING = [
    "c10d-reinit",
    "rank0-only-save",
    "final-step-timeout",
    "device-id",
    "heterogeneous-nodes",
]
OTHERS = [lab_id for lab_id in LABS if lab_id not in FOUNDING]
STAGES = {
    "smoke": ["smoke"],
    "labs": FOUNDING + OTHERS,
    "founding-notebooks": FOUNDING,
    "other-notebooks": OTHERS,
}
CORES_A_LAB, BYTES_A_LAB, MOST_AT_ONCE = 3, 8 * 2**30, 5
STAGE_LIMIT_S = 510  # with five labs at once, and longer in proportion with fewer
FEW_REPEATS = {"device-id": ["-p", "repeats", "1"]}  # each is two more cold starts


@dataclasses.dataclass
class Acceptance:
    out: Path
    device: str
    report: Report
    at_once: int

    def run_stage(self, stage: str, names: list[str]) -> None:
        print(f"Stage {stage}: {len(names)} check(s), {self.at_once} at a time", flush=True)
        for name in names:  # a stage that is killed must not leave an earlier pass
            self.report.record(stage, name, Result("not run"))
        deadline = time.monotonic() + STAGE_LIMIT_S * MOST_AT_ONCE / self.at_once
        pool = ThreadPoolExecutor(self.at_once)
        try:
            list(pool.map(lambda name: self._check(stage, name, deadline), names))
        finally:
            pool.shutdown(cancel_futures=True)

    def _check(self, stage: str, name: str, deadline: float) -> None:
        began = time.monotonic()
        if stage == "smoke":
            result = smoke_test(self._device_for(ranks=3), self.out / stage)
        elif began < deadline:
            result = self._run_lab(stage, name, deadline - began)
        else:
            result = Result("not run", f"The stage's time was up. Run it alone, with --lab {name}.")
        result = dataclasses.replace(result, seconds=round(time.monotonic() - began, 1))
        self.report.record(stage, name, result)
        print(f"  {name}: {result.status} ({result.device}, {result.seconds:.0f} s)", flush=True)
        if result.status != "passed":
            print("".join(f"    {line}\n" for line in result.reason.splitlines()), end="")

    def _device_for(self, ranks: int) -> str:
        if self.device != "auto":
            return self.device
        return "cuda" if len(facts.visible_gpus()) >= ranks else SHARED

    def _run_lab(self, stage: str, lab_id: str, seconds: float) -> Result:
        device, out = self._device_for(sum(LABS[lab_id].slots)), self.out / stage / lab_id
        out.mkdir(parents=True, exist_ok=True)
        command = [
            *(sys.executable, "-m", "runbook", "run" if stage == "labs" else "verify", lab_id),
            *("-p", "device", device, *FEW_REPEATS.get(lab_id, []), "--out", str(out), "--json"),
        ]
        with (out / "command.log").open("w") as log:
            try:
                done = subprocess.run(
                    command, cwd=ROOT, stdout=subprocess.PIPE, stderr=log, timeout=seconds
                )
            except subprocess.TimeoutExpired:
                return Result("failed", f"The stage's time ran out. See {log.name}.", device)
        said = json.loads(done.stdout or "{}")
        outcome = said.get("results", [said])[0]
        if "status" not in outcome:
            return Result("failed", f"{said.get('error', 'It crashed.')} See {log.name}.", device)
        if stage == "labs" and outcome["status"] != "needs-gpu":
            evidence.trim(Path(outcome["broken_run"]).parent, self.out / "trimmed" / lab_id)
        return Result(outcome["status"], outcome["reason"], device, outcome["backend"])


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make accept-gpu ARGS=", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)}")
    parser.add_argument("--lab", action="append", choices=LABS, metavar="ID", help="only these")
    parser.add_argument("--device", choices=DEVICES, default="auto", help="cpu is a rehearsal")
    parser.add_argument("--out", type=Path, default=Path("runs/accept-gpu"))
    args = parser.parse_args()
    if unknown := set(args.stages) - set(STAGES):
        parser.error(f"there is no stage {unknown.pop()!r}. The stages are {', '.join(STAGES)}.")
    return args


def labs_at_once() -> int:
    by_cores = len(os.sched_getaffinity(0)) // CORES_A_LAB
    return max(1, min(MOST_AT_ONCE, by_cores, facts.available_memory() // BYTES_A_LAB))


def main() -> int:
    args = parse()
    if args.device != "cpu" and not facts.visible_gpus():
        raise CannotRun(
            f"torch sees no GPU under {sys.executable}. Check `nvidia-smi`, and that torch is a "
            "CUDA build. To rehearse without one, add --device cpu."
        )
    out = args.out.absolute()
    (out / "nccl").mkdir(parents=True, exist_ok=True)
    # In files of their own, so that the ranks' logs stay as a learner would see them.
    os.environ.setdefault("NCCL_DEBUG", "INFO")
    os.environ.setdefault("NCCL_DEBUG_FILE", str(out / "nccl" / "%p.log"))

    report = Report(out, describe_machine(), STAGES)
    acceptance, all_good = Acceptance(out, args.device, report, labs_at_once()), True
    try:
        for stage in [stage for stage in STAGES if stage in (args.stages or STAGES)]:
            names = [name for name in STAGES[stage] if name in ("smoke", *(args.lab or LABS))]
            acceptance.run_stage(stage, names)
            all_good &= all(report.stages[stage][name].as_expected for name in names)
            if stage == "smoke" and not all_good:
                break  # every lab would fail in the same way
    finally:
        print(f"Report: {report.path}\nEvidence: {evidence.archive(out)}")
    return 0 if all_good else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except RunbookError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
