"""Rules about calls that every rank makes, but in an order that cannot work."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from runbook.preflight.analysis.collectives import DIST, DISTRIBUTED
from runbook.preflight.analysis.control_flow import awaited, control_flow, enclosing_loop
from runbook.preflight.analysis.rank_values import (
    evaluate,
    is_under_rank_test,
    mentions_rank,
    varies,
)
from runbook.preflight.analysis.script import MAX_DEPTH, MAX_VALUES, Script
from runbook.preflight.analysis.uses import calls_of
from runbook.preflight.parsers.python import Function, Scope, argument, last_name
from runbook.preflight.registry import Problem, rule
from runbook.preflight.result import quote

TRANSFER = re.compile(rf"{DIST}\.(i?send|i?recv|batch_isend_irecv)(_object_list)?")
WRITES = re.compile(r"save|write|dump|open|m(a?ke?)dir|download|^to_")
ORDERLESS = ("barrier", "backward", "buffers")  # one of these is like another
MAKE_ALL = "Make all groups on every rank, in one order, and keep those that the rank is in."
STAGE_TEST = re.compile(r"(?i)rank|stage|first|last|prev|next|peer")


@rule("recv-first", page="p2p-deadlock", checks=Script)
def recv_first(script: Script) -> Iterator[Problem]:
    """A blocking `recv` that every rank makes before its `send`.

    ```python
    peer = 1 - dist.get_rank()
    dist.recv(theirs, peer)
    dist.send(mine, peer)
    ```

    It also finds a `recv` at the start of every side of a rank test, and a ring in which every rank
    sends first, which works only while the message fits a buffer. It passes if one side sends
    first, and with `batch_isend_irecv` or an `isend` or `irecv` that is not waited for at once.
    """
    if "recv" not in script.text:
        return
    transfers: dict[Scope, list[ast.Call]] = defaultdict(list)
    for call in sorted(script.calls, key=lambda call: call.lineno):
        if TRANSFER.fullmatch(script.name(call)):
            transfers[script.scopes(call)[0]].append(call)
    for calls in transfers.values():
        unanswered = 0  # the sends above this line, less the receives
        for call, following in pairwise(calls):
            if not unanswered and _blocks(script, call) and _all_wait(script, call, following):
                then = "sends, so nothing is ever sent" if _is_recv(call) else "receives"
                yield Problem(
                    script.location(call),
                    f"Every rank waits in {quote(ast.unparse(call.func))} before it {then}.",
                    "Let one side send first, or post both with `dist.batch_isend_irecv`.",
                )
            unanswered += -1 if "recv" in last_name(call) else 1


@rule("group-order", page="group-order", checks=Script)
def group_order(script: Script) -> Iterator[Problem]:
    """Process groups that the two sides of a rank test make with other members, or in other orders.

    ```python
    if dist.get_rank() < 2:
        group = dist.new_group([0, 1])
    else:
        group = dist.new_group([2, 3])
    ```

    Every rank must make every group, in the same order, even a group that it is not in. So members
    that are worked out from the rank are flagged too. `use_local_synchronization=True` passes.
    """
    if "new_group" not in script.text or "use_local_synchronization" in script.text:
        return
    for node in script.parents:
        if isinstance(node, ast.Call) and (members := _members_by_rank(script, node)):
            yield Problem(
                script.location(node),
                f"Each rank names other members, {quote(ast.unparse(members))}. PyTorch takes the"
                " calls of `new_group` for one group, by their order alone.",
                MAKE_ALL,
            )
        if isinstance(node, ast.If) and node.orelse and varies(evaluate(script, node.test)):
            first, second = _groups(script, node.body), _groups(script, node.orelse)
            if first and second and first != second:
                yield Problem(
                    script.location(node),
                    f"Ranks make different groups, according to {quote(ast.unparse(node.test))}."
                    " PyTorch pairs the calls of `new_group` by their order alone.",
                    MAKE_ALL,
                )


def _members_by_rank(script: Script, call: ast.Call) -> ast.expr | None:
    members = argument(call, "ranks", 0) if script.name(call).endswith(".new_group") else None
    alone = len(getattr(members, "elts", ())) == 1  # such a group waits for nobody
    if not members or alone or enclosing_loop(script, call):  # a loop makes them all
        return None
    return members if mentions_rank(script, members) else None


@rule("set-order", page="collective-mismatch", checks=Script)
def set_order(script: Script) -> Iterator[Problem]:
    """Collectives in a loop over a set, whose order differs from process to process.

    ```python
    for name in set(metrics):
        dist.all_reduce(metrics[name])
    ```

    Each Python process hashes strings with a seed of its own. `sorted` passes, and so does a script
    that mentions `PYTHONHASHSEED`. A set of numbers has one order, and is a false alarm.
    """
    if not script.mentions(DISTRIBUTED) or script.mentions("PYTHONHASHSEED"):
        return
    for loop in script.parents:
        if isinstance(loop, ast.For) and _is_set(script, loop.iter):
            made = control_flow(script).made(*loop.body)
            site = next((s for name, s in made.items() if name not in ORDERLESS), None)
            if site and not is_under_rank_test(script, loop):
                yield Problem(
                    script.location(loop),
                    f"Each rank goes through {quote(ast.unparse(loop.iter))} in its own order,"
                    f" so {quote(ast.unparse(site.call.func))} pairs different items.",
                    "Loop over `sorted(...)` of it.",
                )


def _is_set(script: Script, node: ast.expr, depth: int = 0) -> bool:
    match node:
        case ast.SetComp() | ast.Call(func=ast.Name(id="set" | "frozenset")):
            return True
        case ast.BinOp(op=ast.BitOr() | ast.BitAnd() | ast.Sub(), left=left):
            return last_name(left) == "keys" or _is_set(script, left, depth)
        case ast.Call(func=ast.Name(id="list" | "enumerate" | "tqdm"), args=[inner, *_]):
            return _is_set(script, inner, depth)
    if "sort" in map(last_name, calls_of(script, node)):
        return False
    values = script.assigned(node)[:1] if depth < MAX_DEPTH else []
    return any(_is_set(script, value, depth + 1) for value in values)


@rule("file-race", page="save-race", checks=Script)
def file_race(script: Script) -> Iterator[Problem]:
    """A barrier under a test for a file that one rank is about to write.

    ```python
    if not os.path.exists(cache):
        if dist.get_rank() == 0:
            torch.save(tokenize(rows), cache)
        dist.barrier()
    ```

    A rank that comes late finds the file, and skips the barrier. It passes if a collective comes
    before the write, since all ranks have then made the test.
    """
    for node in script.parents if script.mentions(DISTRIBUTED) else []:
        if not (isinstance(node, ast.If) and (path := _missing_file(node.test))):
            continue
        flow = control_flow(script)
        site = awaited(flow.made(*node.body))
        if not site or flow.made(*node.orelse) or is_under_rank_test(script, node):
            continue
        first = min(one.call.lineno for one in flow.made(*node.body).values())
        if any(call.lineno < first and _writes(call, path) for call in _calls(node.body)):
            yield Problem(
                script.location(node),
                f"One rank may write {quote(path)} before another has made this test. That rank"
                f" then skips {quote(ast.unparse(site.call.func))}, and the others wait there.",
                "Move the collective out of the `if`, so that every rank makes it.",
            )


def _missing_file(test: ast.expr) -> str | None:
    """The path in `not os.path.exists(path)` or `not path.exists()`, as it is written."""
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=ast.Call(func=ast.Attribute() as method) as call):
            if method.attr in ("exists", "isfile", "isdir", "is_file", "is_dir"):
                return ast.unparse(call.args[0] if call.args else method.value)
    return None


def _writes(call: ast.Call, path: str) -> bool:
    receiver = [call.func.value] if isinstance(call.func, ast.Attribute) else []
    given = [*receiver, *call.args, *(keyword.value for keyword in call.keywords)]
    return bool(WRITES.search(last_name(call))) and path in map(ast.unparse, given)


def _is_recv(call: ast.Call) -> bool:
    return last_name(call).startswith(("recv", "irecv"))


def _blocks(script: Script, call: ast.Call) -> bool:
    return last_name(call).startswith(("send", "recv")) or last_name(script.parents[call]) == "wait"


def _statement(script: Script, call: ast.Call) -> ast.AST:
    return next(outer for outer in script.ancestors(call) if isinstance(outer, ast.stmt))


def _all_wait(script: Script, call: ast.Call, following: ast.Call) -> bool:
    """Whether every rank is in this call, or in a `recv` on another side of the test above it."""
    statement = _statement(script, call)
    holder = script.parents[statement]
    if isinstance(holder, ast.If) and varies(evaluate(script, holder.test)):
        firsts = [_transfers(script, side)[:1] for side in _sides(holder)]
        if firsts[0] != [call] or not _every_rank_reaches(script, holder):
            return False
        sources = {
            s for (c,) in filter(None, firsts) for s in script.constants(argument(c, "src", 1))
        }
        if len(firsts) == 3 and not firsts[2] and sources == {0, 1}:
            firsts.pop()  # ranks 0 and 1 wait for each other, whatever the rest do
        return all(first and _is_recv(first[0]) and _blocks(script, first[0]) for first in firsts)
    peer = argument(call, "src" if _is_recv(call) else "dst", 1)
    return (
        _is_recv(following) != _is_recv(call)
        and _blocks(script, following)
        and script.parents[_statement(script, following)] is holder
        and peer is not None
        and any(mentions_rank(script, one) for one in (peer, *script.passed(peer)))
        and _every_rank_reaches(script, statement, in_a_ring=_wraps_around(peer))
    )


def _wraps_around(peer: ast.expr) -> bool:
    """As `(rank + 1) % size` does. A pipeline has ends, which a caller out of sight may spare."""
    return isinstance(peer, ast.BinOp) and isinstance(peer.op, ast.Mod)


def _sides(test: ast.If) -> list[list[ast.stmt]]:
    """The blocks of an `if`, its `elif`s and its `else`, which may be empty."""
    match test.orelse:
        case [ast.If() as inner]:
            return [test.body, *_sides(inner)]
    return [test.body, test.orelse]


def _transfers(script: Script, block: list[ast.stmt]) -> list[ast.Call]:
    """A block's sends and receives in order, with any other call whose name says that it sends."""
    return [
        call
        for call in _calls(block)
        if TRANSFER.fullmatch(script.name(call)) or "send" in last_name(call)
    ]


def _every_rank_reaches(
    script: Script, node: ast.AST, depth: int = 0, in_a_ring: bool = False
) -> bool:
    for outer in script.ancestors(node):
        if isinstance(outer, ast.Match):
            return False
        if isinstance(outer, ast.If) and (
            STAGE_TEST.search(ast.unparse(outer.test)) or mentions_rank(script, outer.test)
        ):
            return False
        if isinstance(outer, Function):
            if any(isinstance(n, ast.Return) and n is not outer.body[-1] for n in ast.walk(outer)):
                return False
            if calls := script.callers.get(outer, [])[:MAX_VALUES]:
                reach = (_every_rank_reaches(script, call, depth + 1, in_a_ring) for call in calls)
                return depth < MAX_DEPTH and all(reach)
            spawned = script.mentions(rf"spawn\(\s*{outer.name}\b")
            return in_a_ring or outer.name == "main" or spawned
    return True


def _groups(script: Script, block: list[ast.stmt]) -> list[str]:
    """The members of each group that a block makes, as they are written."""
    calls = [call for call in _calls(block) if script.name(call).endswith(".new_group")]
    members = (argument(call, "ranks", 0) for call in calls)
    return [ast.unparse(ranks) if ranks else "" for ranks in members]


def _calls(block: list[ast.stmt]) -> list[ast.Call]:
    nodes = (node for statement in block for node in ast.walk(statement))
    return sorted((n for n in nodes if isinstance(n, ast.Call)), key=lambda call: call.lineno)
