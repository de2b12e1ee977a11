"""What the threads of a rank hide: an exception on its way up, and one that outlives the script."""

import sys
import threading
import time
import traceback
from typing import Any

from .journal import Journal, describe, stack_of


def exception_being_handled() -> dict[str, Any] | None:
    """The main thread's. It is never printed if a `finally` or an `except` then hangs."""
    found = sys._current_exceptions().get(threading.main_thread().ident or 0)
    error = found[1] if isinstance(found, tuple) else found  # a tuple before Python 3.12
    if error is None:
        return None
    callers = stack_of(error.__traceback__.tb_frame.f_back) if error.__traceback__ else []
    return {
        "type": type(error).__name__,
        # Unlike `str`, this cannot raise.
        "message": str(traceback.TracebackException(type(error), error, None, lookup_lines=False)),
        "stack": callers + describe(traceback.walk_tb(error.__traceback__)),
    }


def watch_the_exit(journal: Journal, stall_s: float) -> None:
    """Python exits only once all threads but the daemons have ended. Report one that does not."""
    me = threading.current_thread()
    if awaited := [each for each in threading.enumerate() if not each.daemon and each is not me]:
        threading.Thread(target=_await, args=[awaited, journal, stall_s]).start()


def _await(threads: list[threading.Thread], journal: Journal, stall_s: float) -> None:
    since = time.time()
    for thread in threads:
        thread.join(since + stall_s - time.time())
        if thread.is_alive():
            stack = stack_of(sys._current_frames().get(thread.ident or 0))
            journal.write("stall", since=since, stack=stack, thread=thread.name)
            thread.join()
            journal.write("exit", code=0)
