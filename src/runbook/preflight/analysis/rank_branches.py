"""Follow a few sample ranks through a script, to find the collectives that only some reach."""

import ast
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from runbook.preflight.analysis.collectives import (
    DISTRIBUTED,
    Collective,
    as_collective,
    as_property,
)
from runbook.preflight.analysis.control_flow import control_flow, exits_cleanly, fails
from runbook.preflight.analysis.rank_values import (
    ALL_RANKS,
    MAIN_ONLY,
    RANK_WORDS,
    UNKNOWN,
    Bindings,
    bind,
    evaluate,
    varies,
)
from runbook.preflight.analysis.roles import Roles, roles_passed
from runbook.preflight.analysis.script import MAX_DEPTH, Script, remembered
from runbook.preflight.parsers.python import Function, Scope, last_name
from runbook.preflight.result import quote

Ranks = frozenset[int]
Sides = Sequence[Sequence[ast.AST]]  # what follows if a test is true, and if it is false
NO_RANKS: Ranks = frozenset()

# A condition with one of these words asks whether the model is sharded.
SHARDING_TEST = re.compile(r"(?i)deepspeed|fsdp|zero_?(3|stage)|shard|distributed_type|megatron")
# One with these is true in any job with several ranks.
JOB_TEST = re.compile(r"(?i)init|avail|world|num_(proc|gpus)|dist|ddp|parallel|full_tensor|dtensor")
NEGATED = re.compile(r"\bnot\b(?! None)|\bis None|!=|<")
EARLY = "because others leave"


@dataclass(frozen=True)
class State:
    """Which ranks are at a point in the code, and why the others are not."""

    script: Script
    bound: Bindings
    roles: Roles
    ranks: Ranks = ALL_RANKS
    why: str = ""  # empty if the ranks parted before this function was called
    may_have_left: bool = False  # an unknown condition may have made them return or exit
    unsharded: bool = False  # a test has ruled DeepSpeed and FSDP out
    # In a helper that some ranks call, under a test that the caller may know to be false.
    optional: bool = False
    after_break: bool = False  # the others were in this loop too, and have left it
    depth: int = 0


@dataclass(frozen=True)
class PartialCall:
    """A collective that only some ranks reach."""

    collective: Collective
    call: ast.Call | ast.Attribute  # or the property that makes it
    holder: Scope  # the function that the call is in
    ranks: Ranks
    why: str
    site: ast.Call | ast.Attribute  # where to report it: the call, or that of its helper
    script: Script | None  # holds the site; None if the call may match another but is not reported


@dataclass
class Trace:
    """What was met in a block: partial calls, and each `break` or `continue`."""

    reached: list[PartialCall] = field(default_factory=list)
    jumps: list[tuple[ast.stmt, State]] = field(default_factory=list)  # in the innermost loop


@remembered
def partial_calls(script: Script) -> list[PartialCall]:
    """The collectives that only some ranks reach, one for each mistake."""
    if not script.mentions(rf"{RANK_WORDS}|{DISTRIBUTED}|engine\.|{'|'.join(MAIN_ONLY)}"):
        return []
    interpreter = Interpreter(script)
    reached: dict[ast.AST, list[PartialCall]] = defaultdict(list)
    for entry in script.entries:
        if entry not in interpreter.visited:
            # A class is taken as a whole: __enter__ and __exit__ may each hold one of two barriers.
            start = State(script, bound={}, roles={})
            reached[script.owner(entry) or entry] += interpreter.function(entry, start)
    calls = [one for own in reached.values() for one in _unmatched(own) if one.script is script]
    calls = [one for one in calls if one.collective.name != "buffers" or _is_awaited(script, one)]
    calls.sort(key=_priority)
    distinct = []
    seen: set[object] = set()
    for one in calls:
        # All that follows an early exit is one mistake.
        cause = (script.scopes(one.site)[0], one.why) if one.why.startswith(EARLY) else one.site
        if not seen & {one.site.lineno, cause}:
            seen |= {one.site.lineno, cause}
            distinct.append(one)
    return distinct


def _priority(one: PartialCall) -> tuple[bool, bool, bool, int]:
    """Which call stands for a mistake: one that is sure to hang, and a save before its barrier."""
    name, kind, _ = one.collective
    return kind.if_sharded, not kind.saves, name == "buffers", one.site.lineno


def _is_awaited(script: Script, forward: PartialCall) -> bool:
    """Whether the other ranks go on to a collective that is not the same broadcast of buffers.

    DDP leaves the broadcast out after a forward without gradients. So an evaluation on one rank
    pairs with the next training step of the others, and is harmless if nothing comes between.
    """
    site = control_flow(script).next_after(forward.site)
    return site is not None and site.collective.name not in ("buffers", "backward")


def _unmatched(reached: list[PartialCall]) -> list[PartialCall]:
    """The calls left after dropping the collectives that every rank makes, on some line."""
    calls = [*{(one.site, one.script, one.collective, one.ranks): one for one in reached}.values()]
    # A function's own pair of barriers must not hide a lone one in its helper.
    for key in (lambda one: (one.collective.name, one.holder), lambda one: one.collective.name):
        covered: dict[object, Ranks] = defaultdict(frozenset)
        for one in calls:
            covered[key(one)] |= one.ranks
        calls = [one for one in calls if covered[key(one)] != ALL_RANKS]
    return calls


class Interpreter:
    """Steps through the code. Each private method returns the state at the end of its node."""

    def __init__(self, script: Script) -> None:
        self._checked = script
        self.visited: set[Scope] = set()
        self._known: dict[object, list[PartialCall]] = {}

    def function(self, scope: Scope, at: State) -> list[PartialCall]:
        self.visited.add(scope)
        flags = at.unsharded, at.optional, at.after_break
        key = (scope, at.ranks, flags, *at.bound.items(), *at.roles.items())
        if key not in self._known:
            self._known[key] = []  # ends a recursion
            if why := _why_on_one_rank(at.script, scope):
                at = replace(at, ranks=at.ranks & {0}, why=why)
            self._block(scope.body, at, trace := Trace())
            self._known[key] = _unmatched(trace.reached)
        return self._known[key]

    def _block(self, nodes: Sequence[ast.AST], at: State, trace: Trace) -> State:
        for node in nodes:
            if at.ranks:
                at = self._node(node, at, trace)
        return at

    def _node(self, node: ast.AST, at: State, trace: Trace) -> State:
        match node:
            # A rank that raises ends the job loudly, and leaves no hang.
            case ast.Name() | ast.Constant() | ast.Raise():
                return at
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
                if at.ranks != ALL_RANKS:  # a callback may match a call on the other ranks
                    self._block([*ast.iter_child_nodes(node)], at, callback := Trace())
                    trace.reached += (replace(one, script=None) for one in callback.reached)
                return at
            case ast.If() if fails(at.script, node.orelse):  # so every rank must pass the test
                return self._block([node.test, *node.body], at, trace)
            case ast.If() | ast.IfExp():
                self._node(node.test, at, trace)
                sides = [s if isinstance(s, list) else [s] for s in (node.body, node.orelse)]
                return self._branch(node.test, sides, at, trace)
            case ast.BoolOp(values=[*tests, last]):
                self._block(tests, at, trace)
                sides = [[last], []] if isinstance(node.op, ast.And) else [[], [last]]
                return self._branch(ast.BoolOp(node.op, tests), sides, at, trace)
            case ast.For() | ast.AsyncFor() | ast.While():
                return self._loop(node, at, trace)
            case ast.ExceptHandler() | ast.match_case():
                self._block(node.body, at, trace)
                return at
            case ast.Try():
                end = self._block(node.body + node.orelse, at, trace)
                self._block(node.handlers + node.finalbody, at, trace)
                return end if end.ranks or not node.handlers else at

        at = self._block([*ast.iter_child_nodes(node)], at, trace)
        if isinstance(node, ast.Break | ast.Continue):
            trace.jumps.append((node, at))
        elif isinstance(node, ast.Call):
            trace.reached += self._call(node, at) + self._callbacks(node, at)
        elif isinstance(node, ast.Attribute) and (op := as_property(at.script, node)):
            trace.reached += _reach(op, node, at)
        leaves = isinstance(node, ast.Break | ast.Continue | ast.Return)
        return replace(at, ranks=NO_RANKS) if leaves or exits_cleanly(at.script, node) else at

    def _loop(self, loop: ast.For | ast.AsyncFor | ast.While, at: State, trace: Trace) -> State:
        body = [loop.test if isinstance(loop, ast.While) else loop.iter, *loop.body]
        if _is_endless(loop) and 0 not in at.ranks:
            # Workers that wait for orders. Rank 0 gives them from a server's callback.
            self._block(body, at, orders := Trace())
            trace.reached += (replace(one, script=None) for one in orders.reached)
            return at
        end = self._block(body, at, inside := Trace(trace.reached))
        breaks = [point for jump, point in inside.jumps if isinstance(jump, ast.Break)]
        if breaks and (staying := at.ranks.difference(*(point.ranks for point in breaks))):
            why = f"{EARLY} the loop {breaks[0].why.removeprefix(f'{EARLY} early ')}"
            rest = replace(at, ranks=staying, why=why, after_break=True)
            self._block(body, rest, Trace(trace.reached))
        ranks = end.ranks.union(*(point.ranks for _, point in inside.jumps))
        after = replace(end, ranks=ranks) if NO_RANKS < ranks < at.ranks else at
        self._block(loop.orelse, after, trace)
        return after

    def _branch(self, test: ast.expr, sides: Sides, at: State, trace: Trace) -> State:
        values = evaluate(at.script, test, at.bound)
        truths = {rank: v if (v := values[rank]) is UNKNOWN else bool(v) for rank in at.ranks}
        text = ast.unparse(test)
        meaning = ast.unparse(next(iter(at.script.assigned(test)), test))
        if UNKNOWN in truths.values() and (
            SHARDING_TEST.search(f"{text} {meaning}") or len({*truths.values()}) == 1
        ):
            return self._either_side(test, sides, at, trace)
        if not varies((*truths.values(),)):
            return self._block(sides[0 if True in truths.values() else 1], at, trace)

        # Where the rest of the test is unknown, assume the value that separates the ranks.
        unknown_is = True not in truths.values()
        passing = frozenset(r for r, t in truths.items() if (unknown_is if t is UNKNOWN else t))
        inside = Trace(jumps=trace.jumps)
        ends: list[State] = []
        for side, ranks in zip(sides, (passing, at.ranks - passing), strict=True):
            why = f"where {quote(text)} is {'false' if ends else 'true'}"
            start = replace(at, ranks=ranks, why=why, may_have_left=False)
            ends.append(self._block(side, start, inside))
        trace.reached += _unmatched(inside.reached)
        sure = [end.ranks for end in ends if not end.may_have_left]
        ranks = NO_RANKS.union(*sure) or ends[0].ranks | ends[1].ranks
        why = f"{EARLY} early at {quote(text)}"
        return at if ranks == at.ranks else replace(at, ranks=ranks, why=why)

    def _either_side(self, test: ast.expr, sides: Sides, at: State, trace: Trace) -> State:
        """The state after a branch that all ranks take alike, on a condition that is not known."""
        text = ast.unparse(test)
        # The side that runs without sharding, if the test asks about that.
        plain = int(not NEGATED.search(text)) if SHARDING_TEST.search(text) else None
        in_partial_helper = at.ranks != ALL_RANKS and not at.why
        is_switch = plain is not None or _may_be_off(at.script, test)
        optional = at.optional or (in_partial_helper and is_switch)
        # Another module has many options, and its callers know which of them are safe.
        is_option = at.script is not self._checked and not JOB_TEST.search(text)
        ends = []
        for number, side in enumerate(sides):
            start = replace(
                at,
                unsharded=at.unsharded or number == plain,
                optional=optional or (in_partial_helper and is_option),
            )
            ends.append(self._block(side, start, trace))
        fewer, more = sorted(ends, key=lambda end: (len(end.ranks), not end.may_have_left))
        if not fewer.ranks:
            return replace(more, may_have_left=True, optional=optional)
        return replace(fewer, unsharded=at.unsharded, optional=at.optional)

    def _callbacks(self, call: ast.Call, at: State) -> list[PartialCall]:
        """What a helper makes that some ranks hand on, as to `optimizer.step`. It may match."""
        names = [a for a in call.args if isinstance(a, ast.Name)] if at.ranks != ALL_RANKS else []
        return [
            replace(one, script=None)
            for source, function in filter(None, map(at.script.definition, names))
            if isinstance(function, Function) and source is at.script
            for one in self.function(function, replace(at, bound={}, roles={}, why=""))
        ]

    def _call(self, call: ast.Call, at: State) -> list[PartialCall]:
        helper = at.script.helper(call)
        is_own = helper and helper[0] is at.script
        if not is_own and (op := as_collective(at.script, call, at.roles)):
            return _reach(op, call, at)
        if not helper or at.depth >= MAX_DEPTH:
            return []
        source, function = helper
        if at.ranks == ALL_RANKS and self._checked not in (at.script, source) and not is_own:
            return []  # a mistake that lies two files away is reported there
        bound = bind(at.script, call, function, at.bound)
        roles = roles_passed(at.script, call, function, at.roles)
        inner = replace(at, script=source, bound=bound, roles=roles, why="", depth=at.depth + 1)
        # Report it where the ranks part, or as near to that as this file gets.
        return [
            one
            if one.script is None or (one.why and one.script is at.script)
            else replace(one, site=call, script=at.script, why=one.why or at.why)
            for one in self.function(function, inner)
        ]


def _reach(op: Collective, call: ast.Call | ast.Attribute, at: State) -> list[PartialCall]:
    if at.ranks == ALL_RANKS:
        return []
    script = None if _may_be_sound(op, at) else at.script
    return [PartialCall(op, call, at.script.scopes(call)[0], at.ranks, at.why, call, script)]


def _why_on_one_rank(script: Script, scope: Scope) -> str | None:
    for name in map(last_name, getattr(scope, "decorator_list", [])):
        if name in MAIN_ONLY:
            return f"because of `@{name}`"
    bases = map(last_name, getattr(script.owner(scope), "bases", []))
    if getattr(scope, "name", "") == "prepare_data" and any("Lightning" in base for base in bases):
        return "because Lightning calls `prepare_data` once on each node"
    return None


def _is_endless(loop: ast.stmt) -> bool:
    return isinstance(loop, ast.While) and ast.unparse(loop.test) == "True"


def _may_be_off(script: Script, test: ast.expr) -> bool:
    """Whether a test reads a switch that is off by default, or asks if a cache is still empty."""
    match test:
        case ast.Attribute(value=ast.Name(id="self")):
            return script.constants(test) == {False}
        case ast.Name():  # a local variable that starts as False
            local = (v for v in script.assigned(test) if script.scopes(v) == script.scopes(test))
            return "False" in map(ast.unparse, local)
        case ast.Compare(left=cache, ops=[ast.Is()], comparators=[ast.Constant(value=None)]):
            return bool(script.assigned(cache)) or last_name(cache).isupper()
    return False


def _may_be_sound(op: Collective, at: State) -> bool:
    """Whether the ranks that are here may be all that a collective needs."""
    if op.group == "tensor":  # the first two sample ranks are in one such group
        return len(at.ranks & {0, 1}) != 1
    # The ranks that pass a test may be a whole subgroup. One rank alone is no side of a mesh.
    if op.group in ("unknown", "replicas") or (op.group == "mesh" and at.ranks != {0}):
        return True
    if op.name == "backward" and not (at.why or at.after_break):
        return True  # a helper that only some ranks call may train a model of its own
    if op.kind.if_sharded:
        return at.unsharded
    return at.optional and not op.kind.saves
