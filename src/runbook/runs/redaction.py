"""Take known secrets out of a run folder, where a script has printed or raised them."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from urllib.parse import quote, quote_plus

from runbook.text import MASK

SHORTEST = 6  # characters; a shorter value would also match step numbers and parts of words


def redact(folder: Path, secrets: Iterable[str]) -> None:
    """Mask these values in the logs and the events of a job that has ended."""
    values = sorted((each for each in secrets if len(each) >= SHORTEST), key=len, reverse=True)
    if not values:
        return
    secret = re.compile("|".join(re.escape(form) for each in values for form in _forms(each)))

    def hide(value: object) -> object:
        if isinstance(value, dict):
            return {key: hide(each) for key, each in value.items()}
        if isinstance(value, list):
            return [hide(each) for each in value]
        return secret.sub(MASK, value) if isinstance(value, str) else value

    def in_log(line: str) -> str:
        return secret.sub(MASK, line)

    def in_event(line: str) -> str:
        # Only texts change, so that a secret made of digits cannot spoil a time.
        return json.dumps(hide(json.loads(line))) + "\n" if line.endswith("\n") else in_log(line)

    for path in folder.glob("logs/*.log"):
        _rewrite(path, in_log)
    for path in folder.glob("events/*.jsonl"):
        _rewrite(path, in_event)
    (folder / "timeline.html").unlink(missing_ok=True)  # drawn from them; `report` draws it again


def _forms(value: str) -> list[str]:
    """As a script prints it: plainly, in a list, in JSON and in a URL."""
    escaped = repr(value)[1:-1], json.dumps(value)[1:-1]
    return [value, *escaped, quote(value), quote(value, safe=""), quote_plus(value)]


def _rewrite(path: Path, change: Callable[[str], str]) -> None:
    partial = path.with_suffix(".partial")
    with path.open("rb") as before, partial.open("wb") as after:
        for line in before:
            text = change(line.decode(errors="surrogateescape"))
            after.write(text.encode(errors="surrogateescape"))
    partial.replace(path)
