"""Read the dumps of PyTorch's Flight Recorder: NCCL or gloo, pickle or JSON, packed or not."""

import contextlib
import gc
import io
import json
import pickle
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import IO, Any, NoReturn

from runbook.diagnosis.readers.archives import MIB, Unpacker
from runbook.diagnosis.stacks import own_frame
from runbook.errors import BadInput
from runbook.runs.stacks import Frame, Stack
from runbook.text import decode

MAX_MIB = 64  # for one dump, once decompressed; a full buffer of 2,000 calls takes a few MiB
HISTORY = 100  # finished calls kept for each rank, so that thousands of dumps fit in memory
OPENING = 4096  # the bytes that tell a dump from other files
CHUNK = 2**16  # bytes read at a time; the system would map a larger buffer anew for each dump
DEFAULT_GROUP = "0"
PICKLE = re.compile(rb"\x80[\x02-\x05]")

_JSON = re.compile(
    r'\s*\{\s*"(?:version|entries|comm_lib_version|nccl_version|nccl_comm_state|pg_config|pg_status)"'
)
_OWN_KEYS = re.compile(rb"pg_config|pg_status|collective_seq_id|profiling_name")
_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")
_FRAME = itemgetter("filename", "line", "name")


@dataclass(frozen=True, slots=True)
class Call:
    """One collective, or one send or receive, as one rank recorded it."""

    backend: str
    op: str
    group: str  # the process group's name, which is the same on every rank
    group_description: str
    seq: int  # counts the group's collectives from 1; sends and receives count separately
    peer: int | None  # of a send or receive, as an index into the group
    sizes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]
    time: float
    running: bool
    completed: bool  # only NCCL says so; a call that timed out is neither running nor completed
    stack: Stack  # empty in JSON dumps
    timeout: float = 0  # in seconds; 0 if the dump does not say
    p2p: bool = False  # a send, a receive or a batch of them

    @property
    def timed_out(self) -> bool:
        """Whether the dump says so. In gloo's, such a call reads like one that finished."""
        return self.backend == "nccl" and not (self.running or self.completed)

    @property
    def line(self) -> Frame | None:
        """The innermost frame of the user's own code, or failing that outside torch."""
        outside_torch = (frame for frame in reversed(self.stack) if "/torch/" not in frame.file)
        return own_frame(self.stack) or next(outside_torch, None)


@dataclass(frozen=True)
class Dump:
    path: Path
    rank: int
    calls: tuple[Call, ...]  # oldest first: all that are running, and the latest of the rest
    issued: dict[str, int]  # by group: the last collective among the entries
    members: dict[str, tuple[int, ...]]  # by group; gloo lists one at most, and not its name
    local_ids: dict[str, int]  # by group: this rank's own number for it
    counters: dict[int, int]  # by local id: the last call issued, even if no entry is left


def is_dump(path: Path) -> bool:
    """Judged by the first bytes, since jobs give their dumps any name."""
    with contextlib.suppress(BadInput), _open(path) as stream:
        return opens_a_dump(stream.read(OPENING))
    return False


def opens_a_dump(start: bytes) -> bool:
    start = start[:OPENING]
    return bool(_OWN_KEYS.search(start) and (PICKLE.match(start) or _JSON.match(decode(start))))


def read_dump(path: Path) -> Dump:
    with _open(path) as stream:
        return load_dump(path, stream)


def load_dump(path: Path, stream: IO[bytes]) -> Dump:
    """The dump in a stream. `path` only names it, and tells its rank."""
    data = b"".join(islice(iter(lambda: stream.read(CHUNK), b""), MAX_MIB * MIB // CHUNK + 1))
    if len(data) > MAX_MIB * MIB:
        raise BadInput(
            f"{path} holds more than {MAX_MIB} MiB, the limit for one dump."
            " Record fewer calls, with a lower TORCH_FR_BUFFER_SIZE."
        )
    try:
        with _no_garbage_collection():
            return _dump(
                path, _PlainData(data, path).load() if PICKLE.match(data) else json.loads(data)
            )
    except BadInput:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise BadInput(
            f"{path} is cut short, or is not a Flight Recorder dump ({type(error).__name__})."
            " Copy it again, or leave it out."
        ) from None


def rank_of(path: Path) -> int:
    """A dump does not say whose it is: `rank3.json`, `trace_3` and `rank_3/trace` all do."""
    for pattern, name in (
        (r"(?<!local_)rank[-_=]?(\d+)", path.name),
        (r"(\d+)\D*$", path.name.removesuffix(".bz2")),
        (r"(?:^|rank[-_=]?)(\d+)$", path.parent.name),
    ):
        if number := re.search(pattern, name, re.IGNORECASE):
            return int(number[1])
    raise BadInput(f"The name of {path} does not tell its rank. Rename it, as in rank3.")


@contextlib.contextmanager
def _open(path: Path) -> Iterator[IO[bytes]]:
    """The file, decompressed."""

    def refuse(_: str, why: str) -> NoReturn:
        raise BadInput(why)

    try:
        with path.open("rb") as file:
            yield Unpacker(str(path), 0, lambda _: False, refuse).decompressed(str(path), file)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A dump's many containers would set off searches for cycles through all earlier dumps."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class _PlainData(pickle.Unpickler):
    """A pickle can only run code through a global, and a real dump has none."""

    def __init__(self, data: bytes, path: Path) -> None:
        # With no buffer to peek into, pickle calls `read` for each opcode, at a third of the speed.
        super().__init__(io.BufferedReader(io.BytesIO(data), CHUNK))
        self._path = path

    def find_class(self, module: str, name: str) -> NoReturn:
        raise BadInput(
            f"{self._path} is a pickle that names code ({f'{module}.{name}'[:80]!r}), which no"
            " Flight Recorder dump does. Nothing was run. Leave it out."
        )


def _dump(path: Path, raw: Any) -> Dump:
    if not raw.keys() & {"entries", "pg_config", "pg_status"}:
        raise KeyError("entries")
    entries = raw.get("entries", [])
    latest = {entry["process_group"][0]: entry for entry in entries}
    return Dump(
        path=path,
        rank=rank_of(path),
        calls=_calls(entries),
        issued={_name(group): int(e["collective_seq_id"]) for group, e in latest.items()},
        members={
            _name(name): members
            for name, group in raw.get("pg_config", {}).items()
            if (members := _ranks(str(group["ranks"])))
        },
        local_ids={_name(group): int(e["pg_id"]) for group, e in latest.items() if "pg_id" in e},
        counters={
            int(local_id): int(status["last_enqueued_collective"])
            for local_id, status in raw.get("pg_status", {}).items()
        },
    )


def _calls(entries: list[Any]) -> tuple[Call, ...]:
    recent = max(len(entries) - HISTORY, 0)
    unretired = [entry for entry in entries[:recent] if not entry.get("retired")]
    # The parts of a coalesced call share its numbers, and only the whole is ever retired.
    wholes = entries if unretired else entries[recent:]
    completed = {_key(entry) for entry in wholes if entry.get("state") == "completed"}
    ended = completed | {_key(entry) for entry in wholes if entry.get("retired")}
    kept = [entry for entry in unretired if _key(entry) not in ended] + entries[recent:]
    return tuple(_call(e, (key := _key(e)) not in ended, key in completed) for e in kept)


def _call(entry: Any, running: bool, completed: bool) -> Call:
    backend, op, peer = _operation(entry["profiling_name"])
    group, description = entry["process_group"]
    return Call(
        backend=backend,
        op=op,
        group=_name(group),
        group_description="" if description == "undefined" else _name(description),
        seq=int(entry["collective_seq_id"] if peer is None else entry.get("p2p_seq_id", 0)),
        peer=peer,
        sizes=_sizes(tuple(map(tuple, entry.get("input_sizes", ())))),
        dtypes=_dtypes(tuple(entry.get("input_dtypes", ()))),
        time=entry.get("time_created_ns", 0) / 1e9,
        running=running,
        completed=completed,
        stack=_stack(tuple(map(_FRAME, entry.get("frames", ())))),
        timeout=entry.get("timeout_ms", 0) / 1e3,
        p2p=peer is not None or bool(entry.get("is_p2p")),
    )


def _key(entry: Any) -> tuple[object, ...]:
    return entry["process_group"][0], entry["collective_seq_id"], entry.get("p2p_seq_id")


# Ranks repeat themselves and each other, so these share one copy of each value among all dumps.


def _name(name: object) -> str:
    return sys.intern(str(name))


@lru_cache(maxsize=4096)
def _operation(profiling_name: str) -> tuple[str, str, int | None]:
    """The back end, the operation and its peer, from "nccl:all_reduce" or "nccl:send 0->1"."""
    backend, _, op = profiling_name.rpartition(":")
    transfer = _TRANSFER.fullmatch(op)
    return (backend, transfer[1], int(transfer[2])) if transfer else (backend, op, None)


@lru_cache(maxsize=4096)
def _ranks(listed: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", listed)))


@lru_cache(maxsize=4096)
def _sizes(shapes: tuple[tuple[Any, ...], ...]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(map(int, shape)) for shape in shapes)


@lru_cache(maxsize=4096)
def _dtypes(names: tuple[object, ...]) -> tuple[str, ...]:
    return tuple(map(str, names))


@lru_cache(maxsize=4096)
def _stack(frames: tuple[tuple[Any, ...], ...]) -> Stack:
    return tuple(Frame(str(file), int(line), str(name)) for file, line, name in reversed(frames))
