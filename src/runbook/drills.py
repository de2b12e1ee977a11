"""A drill is an unnamed failure: a lab, a layout and a culprit, all chosen by one seed."""

import json
import random
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from runbook import runs
from runbook.cluster import LOCAL, devices
from runbook.errors import BadInput, CannotRun
from runbook.lessons import parameters
from runbook.lessons.catalog import all_labs
from runbook.lessons.experiment import Experiment
from runbook.lessons.lab import Lab, read_script, without_marks
from runbook.pages import find_page
from runbook.runs import Run
from runbook.views.evidence import waits

# At least three ranks each, so that the culprit is in the minority.
LAYOUTS = ((2, 1), (1, 2), (2, 2), (3, 1), (1, 3), (1, 1, 1), (1, 2, 1))


def candidates() -> list[Lab]:
    return [lab for lab in all_labs() if lab.culprits]


def draw(seed: int, given: Mapping[str, object]) -> tuple[Lab, dict[str, object]]:
    """The lab and its parameters. `given` may hold only parameters that all labs have."""
    parameters.refuse_unknown(given, [p for p in parameters.COMMON if p != parameters.SEED])
    chance = random.Random(seed)
    lab, layout = chance.choice(candidates()), chance.choice(LAYOUTS)
    where = parameters.check(given, parameters.COMMON)
    drawn = {"slots": devices.default_slots(layout, where["device"])}
    chosen = {**(drawn if where["cluster"] == LOCAL else {}), **given, "seed": seed}
    slots = parameters.check(chosen, parameters.COMMON)["slots"]
    if slots != parameters.AUTO and sum(slots) < 3:
        raise BadInput("A drill needs at least 3 ranks, or no rank is the odd one out.")
    if parameters.CULPRIT in lab.parameters:
        chosen["culprit"] = chance.randrange(sum(lab.settings(chosen)["slots"]))
    return lab, chosen


def stage(seed: int, given: Mapping[str, object], out: Path) -> "Incident":
    lab, chosen = draw(seed, given)
    experiment = Experiment(lab, chosen, out)
    folder = runs.new_folder(out, f"drill-{seed}")
    experiment.folder = runs.new_folder(folder, "sealed")
    broken = experiment.script("broken")
    script = without_marks(read_script(broken))
    try:
        attempt = experiment.attempt("broken", None, {f"train{broken.suffix}": script})
    finally:
        experiment.release()
    if attempt.verdict != "reproduced" or not lab.culprits:
        raise CannotRun(
            "The job did not fail as this drill meant it to, which a very busy machine can cause. "
            f"Run it again, or raise timeout_s. Its run is in {attempt.run.folder}."
        )
    for part in ("logs", "dumps"):
        shutil.copytree(attempt.run.folder / part, folder / "incident" / part)
    (folder / "incident/ranks.txt").write_text(waits(attempt.run).text + "\n")
    answer = {
        "cause": lab.id,
        "culprits": lab.culprits(attempt.run, attempt.settings),
        "seen": attempt.reason,
        "run": attempt.run.folder.name,
    }
    (folder / "sealed/answer.json").write_text(json.dumps({"format": 1, **answer}, indent=2))
    return Incident(folder)


@dataclass(frozen=True)
class Debrief:
    cause: str
    culprits: list[int]
    right_cause: bool
    right_rank: bool
    headline: str
    steps: list[str]  # the way from the evidence to the answer

    @property
    def passed(self) -> bool:
        return self.right_cause and self.right_rank


class Incident:
    """A drill's folder. `incident/` holds what on-call would have, and `sealed/` the rest."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.parent if folder.name == "incident" else folder
        self.evidence = self.folder / "incident"
        try:
            self._answer = json.loads((self.folder / "sealed/answer.json").read_bytes())
        except (OSError, ValueError):
            raise BadInput(f"{folder} is no drill. Name one that `runbook drill` made.") from None
        self.run = Run(self.folder / "sealed" / self._answer["run"])

    @property
    def summary(self) -> str:
        layout = "+".join(map(str, self.run.slots))
        return (
            f"A training job on {len(self.run.slots)} nodes, with {layout} ranks, has gone wrong. "
            f"What is the cause, and which rank left the common path first? The evidence is "
            f"in {self.evidence}."
        )

    def debrief(self, cause: str, rank: int) -> Debrief:
        guessed, page = find_page(cause), find_page(self._answer["cause"])
        if rank not in range(len(self.run.ranks)):
            raise BadInput(f"There is no rank {rank}. This job has 0 to {len(self.run.ranks) - 1}.")
        culprits, tells = self._answer["culprits"], {lab.id: lab.tell for lab in candidates()}
        right_cause, right_rank = guessed.id == page.id, rank in culprits
        endings = ", ".join(f"rank {each.number} {each.ending}" for each in self.run.ranks)
        steps = [
            f"How each rank ended: {endings}. A timeout, a peer that left and a launcher's SIGTERM "
            "are echoes. Look for what differs.",
            f"The sign to look for: {tells.get(page.id, page.check)}",
            f"In this job: {self._answer['seen']}",
        ]
        if not right_cause and guessed.id in tells:
            steps += [f"For {guessed.id}: {tells[guessed.id]} That was not so."]
        elif not right_cause:
            steps += [f"Nothing here points to {guessed.id}. To test for it: {guessed.check}"]
        if not right_rank:
            steps += [f"Rank {rank} was a victim. It did what the job expected of it."]
        steps += [f"The fix: {page.fix} More: `runbook show {page.id}`."]
        score = "Right" if right_cause and right_rank else "Not right"
        score = "Half right" if right_cause != right_rank else score
        blamed = " or ".join(map(str, culprits))
        headline = f"{score}. It was {page.id} ({page.title}), and rank {blamed}."
        return Debrief(page.id, culprits, right_cause, right_rank, headline, steps)
