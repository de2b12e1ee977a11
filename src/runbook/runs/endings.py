"""How a rank ended, in the words of gloo, NCCL or CUDA. docs/gpus.md has the sources."""

import re

# The first match counts.
MESSAGES = {
    "timed out": r"Timed out waiting \d+ms|Watchdog caught collective operation timeout",
    "size mismatch": r"op\.preamble\.length <= op\.nbytes|Received data size doesn't match"
    r"|message truncated : receiving",
    "shared a GPU": r"Duplicate GPU detected|Multiple Ranks are using the same GPU",
    "no such GPU": r"invalid device ordinal|device_id cuda:\d+ is out of range",
    "peer left": r"Connection (closed|reset) by peer|Broken pipe|ncclRemoteError"
    r"|NCCL communicator was aborted|dump signal from another rank",
}


def recognize(text: str) -> tuple[str, str] | None:
    """The ending that this output shows, and the line that shows it."""
    for ending, pattern in MESSAGES.items():
        if found := re.search(pattern, text):
            # A progress bar's returns end lines too.
            return ending, next(line for line in text.splitlines() if found[0] in line)
    return None
