"""The server: answers the client on its standard streams, and outlives the jobs that it starts.

    in:  lines {"id", "ask", "args"}, where `ask` names a method of `Server`
    out: for each, a line {"id", "answer"} or {"id", "error"}. For `run`, the runner's lines
         follow, and then {"id", "closed"}

Both sides also send an empty line every second, since a dropped connection gives no EOF. The server
ends, with all that it started, on EOF, on a signal, after `silence_s` without a line, or after
`idle_s` without a job. It has no threads, so that it can fork.
"""

import contextlib
import json
import math
import os
import select
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import facts, forkserver, runner
from .processes import PR_SET_CHILD_SUBREAPER, end_descendants, fork, prctl, reap

BEAT_S = 1
LAST_WORDS_S = 5  # for the runners to end their jobs, once the server is leaving
READ_BYTES = 1 << 20


def whole_lines(buffer: bytearray, data: bytes) -> bytes:
    """Add the data to the buffer, and take from it the lines that are now complete."""
    head, newline, tail = data.rpartition(b"\n")
    lines = bytes(buffer) + head + newline if newline else b""
    if newline:
        buffer.clear()
    buffer += tail
    return lines


@dataclass
class Running:
    """A job's share of one node."""

    channel: socket.socket
    scratch: str
    unread: bytearray = field(default_factory=bytearray)
    keep: bool = False


class Server:
    def __init__(self, silence_s: float | None, idle_s: float) -> None:
        self._silence_s, self._idle_s = silence_s or math.inf, idle_s
        self._heard = self._busy = self._spoke = time.monotonic()
        self._leave_at = math.inf
        self._unread, self._unsent = bytearray(), bytearray()
        self._jobs: dict[int, Running] = {}
        self._ports: dict[int, socket.socket] = {}
        self._forkserver: tuple[str, int, socket.socket] | None = None  # device, pid, socket
        self._question = 0

    # What the client may ask.

    def use_scratch(self, folder: str) -> None:
        tempfile.tempdir = str(Path(os.path.expandvars(folder)).expanduser().absolute())
        Path(tempfile.tempdir).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile().close()

    def facts(self, modules: list[str], interface: str, find_gpus: bool) -> dict[str, Any]:
        return facts.gather(modules, interface, find_gpus)

    def clock(self) -> float:
        return time.time()

    def resolve(self, name: str) -> str | None:
        return facts.resolve(name)

    def dial(self, address: str, port: int) -> None:
        socket.create_connection((address, port), timeout=5).close()

    def reserve_port(self, address: str, listen: bool = False) -> int:
        """A port that no other run gets. Unless we listen on it, torch's store can."""
        holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((address, 0))
        if listen:
            holder.listen(socket.SOMAXCONN)
        self._ports[port := int(holder.getsockname()[1])] = holder
        return port

    def free_port(self, port: int) -> None:
        self._ports.pop(port).close()

    def warm_up(self, warm: dict[str, Any], files: tuple[int, ...] = ()) -> None:
        """Have the fork server import `modules` and, given its files, start a runner."""
        message = [json.dumps(warm["modules"]).encode()]
        if self._forkserver and self._forkserver[0] == warm["device"]:
            with contextlib.suppress(ConnectionError):  # it has died, and is replaced
                socket.send_fds(self._forkserver[2], message, files)
                return
        if self._forkserver:
            self._forkserver[2].close()
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            pid = _fork_with(lambda: forkserver.serve(theirs, warm["env"]), theirs.fileno())
        self._forkserver = warm["device"], pid, ours
        socket.send_fds(ours, message, files)

    def run(self, request: runner.Request, warm: dict[str, Any] | None) -> str:
        """Start a runner. Returns the folder that it works in."""
        scratch = str(Path(tempfile.mkdtemp(prefix="runbook-node-")).absolute())
        ours, theirs = socket.socketpair()
        self._jobs[self._question] = Running(ours, scratch)
        # In a file, since the fork server may be busy, and would block a write to a socket.
        with theirs, tempfile.TemporaryFile("w+") as file:
            json.dump({**request, "id": self._question, "scratch": scratch}, file)
            file.seek(0)
            files = theirs.fileno(), file.fileno()
            if warm:
                self.warm_up(warm, files)
            else:
                _fork_with(lambda: runner.serve(theirs, file.fileno()), *files)
        return scratch

    def stop(self, job: int) -> None:
        self._tell_runner(job, runner.STOP)

    def finish(self, job: int, keep: bool) -> None:
        """Let a runner exit, and remove its folder unless it is to be kept."""
        if running := self._jobs.get(job):
            running.keep = keep
            self._tell_runner(job, runner.KEEP if keep else b"")
            running.channel.shutdown(socket.SHUT_WR)

    # The loop.

    def serve(self) -> None:
        prctl(PR_SET_CHILD_SUBREAPER, 1)  # for the processes of a runner that was killed
        os.set_blocking(1, False)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: self._leave_soon())
        try:
            with contextlib.suppress(ConnectionError, EOFError):
                while self._is_wanted():
                    self._exchange()
        finally:
            for running in self._jobs.values():
                running.channel.close()
            end_descendants()
            for running in self._jobs.values():
                _remove(running)

    def _leave_soon(self) -> None:
        self._leave_at = min(self._leave_at, time.monotonic() + LAST_WORDS_S)

    def _is_wanted(self) -> bool:
        now = time.monotonic()
        if self._jobs:
            self._busy = now
        if self._leave_at < math.inf:  # the signal has reached the runners too: hear them out
            return now < self._leave_at and bool(self._jobs or self._unsent)
        # A slow answer has kept us from reading, so what is waiting to be read counts as heard.
        silent = now > self._heard + self._silence_s and not select.select([0], [], [], 0)[0]
        return not silent and now < self._busy + self._idle_s

    def _exchange(self) -> None:
        if not self._unsent and time.monotonic() > self._spoke + BEAT_S:
            self._unsent += b"\n"
        # While the client is slow to read, the runners wait, and their output stays on disk.
        jobs = {} if self._unsent else self._jobs
        channels = {job.channel.fileno(): number for number, job in jobs.items()}
        writing = [1] if self._unsent else []
        readable, writable, _ = select.select([0, *channels], writing, [], BEAT_S)
        if writable:
            with contextlib.suppress(BlockingIOError):
                del self._unsent[: os.write(1, self._unsent)]
            self._spoke = time.monotonic()
        for source in readable:
            if source == 0:
                self._read_client()
            else:
                self._read_runner(channels[source])
        reap()

    def _read_client(self) -> None:
        if not (data := os.read(0, READ_BYTES)):
            raise EOFError
        self._heard = time.monotonic()
        for line in filter(None, whole_lines(self._unread, data).split(b"\n")):
            question = json.loads(line)
            self._question = question["id"]
            try:
                self._send(self._question, answer=getattr(self, question["ask"])(*question["args"]))
            except OSError as error:
                self._send(self._question, error=str(error))
            self._busy = time.monotonic()

    def _read_runner(self, job: int) -> None:
        running, data = self._jobs[job], b""
        with contextlib.suppress(ConnectionError):
            data = running.channel.recv(READ_BYTES)
        if data:
            self._unsent += whole_lines(running.unread, data)
            return
        del self._jobs[job]
        running.channel.close()
        if not self._jobs:  # anything that is left belongs to a runner that was killed
            end_descendants(spare=[self._forkserver[1]] if self._forkserver else [])
        _remove(running)
        self._send(job, closed=True)

    def _tell_runner(self, job: int, word: bytes) -> None:
        with contextlib.suppress(KeyError, ConnectionError):  # it has ended meanwhile
            self._jobs[job].channel.send(word)

    def _send(self, question: int, **message: Any) -> None:
        self._unsent += json.dumps({"id": question, **message}).encode() + b"\n"


def _remove(running: Running) -> None:
    if not running.keep:
        shutil.rmtree(running.scratch, ignore_errors=True)


def _fork_with(child: Callable[[], None], *files: int) -> int:
    """Fork a child that holds only these files, so that EOF reaches those who wait for it."""

    def start() -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, 0)
        os.dup2(nothing, 1)
        # Pointed at nothing and not closed, since Python's objects still own these numbers.
        for path in Path("/proc/self/fd").iterdir():
            if int(path.name) not in (0, 1, 2, nothing, *files):
                os.dup2(nothing, int(path.name), inheritable=False)
        child()

    return fork(start)
