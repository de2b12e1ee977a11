"""Trace a loop's iterable back to its loader, sampler and dataset, and see how ranks split it."""

import ast
import re
from collections.abc import Iterator

from runbook.preflight.analysis.control_flow import control_flow
from runbook.preflight.analysis.rank_values import evaluate, mentions_rank, varies
from runbook.preflight.analysis.script import MAX_DEPTH, Script, Value, remembered
from runbook.preflight.parsers.python import Function, Scope, argument, arguments, dotted, last_name

MAX_STEPS = 12  # from a loop back to its dataset
# Functions whose length goes with that of their first argument, and the same for methods.
WRAPPERS = re.compile(r"enumerate|tqdm|iter|list|sorted|len|\w*DataLoader|WebLoader|ConcatDataset")
METHODS = ("map", "filter", "shuffle", "with_format", "decode", "to_tuple", "batched", "readlines")
WORLD_SIZE = re.compile(r"(?i)world|num_(processes|replicas|gpus|ranks)")
# Signs that the shares were made equal, or that a share never ends.
EVENED = re.compile(r"(?i)pad|cycle|repeat|infinite|total_size|drop_last|with_epoch|resampled")
LOADER = re.compile(r"(?i).*loader|(\w+_)?dl")


def sources(script: Script, node: ast.expr) -> Iterator[Value]:
    """An iterable, then what it wraps or stands for, and so on back to where the items start."""
    value: Value | None = script, node
    for _ in range(MAX_STEPS):
        if value:
            yield value
            value = _source(*value)


def is_loader(script: Script, iterable: ast.expr) -> bool:
    """Whether an iterable yields batches, to judge by the names behind it."""
    names = {last_name(node) for _, node in sources(script, iterable)}
    return any(map(LOADER.fullmatch, names)) and not names & {"range", "zip"}


def sampler_of(script: Script, iterable: ast.expr) -> ast.Call | None:
    """The `DistributedSampler` of the loader behind an iterable."""
    for source, node in sources(script, iterable):
        if isinstance(node, ast.Call) and (sampler := argument(node, "sampler")):
            calls = (one for _, one in sources(source, sampler) if isinstance(one, ast.Call))
            return next((call for call in calls if last_name(call) == "DistributedSampler"), None)
    return None


def uneven_split(script: Script, iterable: ast.expr, depth: int = 0) -> ast.expr | None:
    """The expression that gives each rank its own items, if nothing makes their numbers equal."""
    if depth >= MAX_DEPTH:
        return None
    for source, node in sources(script, iterable):
        if splits(source, node):
            return None if source.scopes(node)[0] in _evening(source) else node
        if not isinstance(node, ast.Call):
            continue
        if sampler := _given_sampler(node):
            return uneven_split(source, sampler, depth + 1)
        share = _passed_on(source, node)
        if share and (split := uneven_split(source, share, depth + 1)):
            return split
        if generator := _generator(source, node):
            return _split_in(*generator)
    return None


def _passed_on(script: Script, call: ast.Call) -> ast.expr | None:
    """The argument whose items a helper or a dataset loops over, to pack or to read them."""
    helper = script.helper(call)
    if not helper or control_flow(script).shares(call):
        return None
    source, function = _generator(script, call) or helper
    if _may_be_even(source, function) or helper[1] in _evening(helper[0]):
        return None
    looped = (node.iter for node in ast.walk(function) if isinstance(node, ast.For))
    names = (dotted(each) for items in looped for each in (items, *source.assigned(items)[:1]))
    given = arguments(call, helper[1])
    return next((given[name] for name in names if name in given), None)


def _may_be_even(script: Script, function: Function) -> bool:
    """Whether it pads its items, or may go on for ever, or stop at a count."""
    ends_itself = any(isinstance(node, ast.While | ast.Break) for node in ast.walk(function))
    return ends_itself or function in _evening(script)


def _source(script: Script, node: ast.expr) -> Value | None:
    inner: ast.expr | None = None
    match node:
        case ast.Name() | ast.Attribute():
            values = script.assigned(node) or script.passed(node)
            inner = next((v for v in values if not isinstance(v, ast.Constant)), None)
            if inner and (position := script.position(node, inner)) is not None:
                return _only(script.results(inner, position))
        case ast.IfExp():  # as in `DistributedSampler(data) if distributed else None`
            inner = node.orelse if isinstance(node.body, ast.Constant) else node.body
        case ast.Call(func=ast.Name(id="range" | "trange"), args=[count] | [_, count, *_]):
            inner = count
        case ast.Call() if last_name(node) == "Subset":
            inner = argument(node, "indices", 1)
        case ast.Call() if WRAPPERS.fullmatch(last_name(node)):
            inner = argument(node, "dataset", 0)
        case ast.Call(func=ast.Attribute(value=receiver, attr=method)) if method in METHODS:
            inner = receiver
        case ast.Call():
            return _only(script.results(node))
    return (script, inner) if inner else None


def _only(results: list[Value]) -> Value | None:
    return results[0] if len(results) == 1 else None


def splits(script: Script, node: ast.AST) -> bool:
    """Whether an expression gives each rank its own items."""
    match node:
        # rows[rank::world_size], range(rank, count, world_size), array_split(rows, n)[rank]
        case (
            ast.Subscript(slice=ast.Slice(lower=ast.expr() as rank, upper=None, step=ast.expr()))
            | ast.Call(func=ast.Name(id="range"), args=[rank, _, _])
            | ast.Subscript(value=ast.Call(func=ast.Attribute(attr="array_split")), slice=rank)
            # index % world_size == rank
            | ast.Compare(left=ast.BinOp(op=ast.Mod()), comparators=[rank])
            # range(10 + rank)
            | ast.Call(func=ast.Name(id="range"), args=[ast.BinOp(left=ast.Constant(), right=rank)])
        ):
            return varies(evaluate(script, rank))
        case ast.ListComp(generators=[loop]) | ast.GeneratorExp(generators=[loop]):
            return any(splits(script, part) for part in (loop.iter, *loop.ifs))
        case ast.Call() if last_name(node) in ("shard", "islice", "open", "glob", "listdir"):
            counted = last_name(node) == "islice" and len(node.args) < 4
            given = [*node.args, *(keyword.value for keyword in node.keywords)]
            return not counted and any(mentions_rank(script, value) for value in given)
        case ast.Call() if last_name(node) == "split_between_processes":
            padding = argument(node, "apply_padding", 1)
            return padding is None or script.constants(padding) == {False}
        case ast.Call():
            splitter = argument(node, "nodesplitter")
            by_node = splitter and last_name(splitter) == "split_by_node"
            return bool(by_node) or last_name(node) == "split_dataset_by_node"
    return False


def _given_sampler(loader: ast.Call) -> ast.expr | None:
    """It decides a loader's length, in place of the dataset."""
    return argument(loader, "batch_sampler") or argument(loader, "sampler")


def _generator(script: Script, call: ast.Call) -> tuple[Script, Function] | None:
    """The function that yields a call's items: a dataset's `__iter__`, or a helper."""
    found = script.definition(call.func)
    if found and isinstance(found[1], ast.ClassDef):
        return script.method(found, "__iter__")
    return None if script.results(call) else script.helper(call)


@remembered
def _split_in(script: Script, generator: Function) -> ast.expr | None:
    if _may_be_even(script, generator):
        return None
    for node in ast.walk(generator):
        if isinstance(node, ast.Attribute):  # `self.files` may have been split in `__init__`
            node = next(iter(script.assigned(node)), node)
        if isinstance(node, ast.expr) and splits(script, node):
            return None if script.scopes(node)[0] in _evening(script) else node
    return None


@remembered
def _evening(script: Script) -> set[Scope]:
    """The scopes that pad or trim by the world size, as `len(rows) // world_size` does."""
    found = set()
    for node in script.parents:
        match node:
            case ast.BinOp(op=ast.FloorDiv() | ast.Div() | ast.Mod(), right=divisor):
                evens = any(WORLD_SIZE.search(last_name(part)) for part in ast.walk(divisor))
                evens = evens and not splits(script, script.parents[node])
            case (
                ast.Name(id=name) | ast.Attribute(attr=name) | ast.keyword(arg="resampled" as name)
            ):
                evens = bool(EVENED.fullmatch(name))
            case _:
                evens = False
        if evens:
            found.add(script.scopes(node)[0])
    return found
