"""Rules about a rank that leaves the others by a decision of its own."""

import ast
import re
from collections.abc import Iterator

from runbook.preflight.analysis.collectives import DISTRIBUTED, SHARDS
from runbook.preflight.analysis.control_flow import (
    JOIN,
    SHARING,
    Made,
    Site,
    awaited,
    control_flow,
    enclosing_loop,
    fails,
    jumps,
)
from runbook.preflight.analysis.iterables import is_loader, uneven_split
from runbook.preflight.analysis.own_values import Origin, catches_own_error, own_values
from runbook.preflight.analysis.rank_values import ALL_UNKNOWN, evaluate, is_under_rank_test
from runbook.preflight.analysis.script import Script, remembered
from runbook.preflight.parsers.python import Loop, Scope, dotted, last_name
from runbook.preflight.registry import Problem, rule
from runbook.preflight.result import quote

AGREE = (
    "Put the answer in a tensor, `all_reduce` it with `ReduceOp.MAX` on every rank, and test the"
    " result."
)
SAME_STEPS = (
    "Run the same number of steps on every rank, or `all_reduce` a flag in each step and stop when"
    " any rank has run out."
)
LOADER_HOOKS = ("train_dataloader", "get_train_dataloader")
FIXED_STEPS = r"limit_train_batches"
# Flags by which a callback steers the loop of Trainer or Lightning. Neither shares them.
CONTROL = re.compile(
    r"control\.should_(training_stop|epoch_stop|evaluate|log)|(self\.)?trainer\.should_stop"
)


@rule("unshared-decision", page="collective-mismatch", checks=Script)
def unshared_decision(script: Script) -> Iterator[Problem]:
    """A test that each rank answers for itself, and that decides whether it makes a collective.

    ```python
    model = DistributedDataParallel(model)
    for batch in loader:
        loss = model(batch)
        if loss.isnan():
            continue
        loss.backward()
    ```

    The test reads the rank's batch, its loss, its clock or random numbers that it does not share,
    or asks whether a future is done or its part of a later gather is empty. Or it reads a stop
    file, or a flag that is set by such a test, by a signal handler, in an `except`, or on only some
    ranks. The collective stands under the test or in a loop of that many turns, or is skipped by a
    `break`, `continue`, `return` or clean exit. In Lightning, returning `None` from `training_step`
    skips `backward`.

    A value that was reduced, gathered or broadcast passes. So does one from a function that cannot
    be followed, unless it is a loss tested for NaN or a mask. Raising an error passes, since that
    ends the whole job.
    """
    if not script.mentions(DISTRIBUTED):
        return
    for node in script.parents:
        if not isinstance(node, ast.If | ast.While | ast.For):
            continue
        if not (test := next(filter(own_values(script).origin, _decided_by(node)), None)):
            continue
        origin = own_values(script).origin(test)
        # A rank test is left to `partial-collective`.
        if not origin or evaluate(script, test) != ALL_UNKNOWN:
            continue
        if not is_under_rank_test(script, node) and (site := _at_stake(script, node)):
            yield _problem(
                script,
                node,
                site,
                f"Each rank decides {quote(ast.unparse(test))} alone, from {origin.value}."
                f" When they disagree, only some reach {_name(site)}, and wait there.",
                AGREE,
            )


@rule("unshared-control", page="collective-mismatch", checks=Script)
def unshared_control(script: Script) -> Iterator[Problem]:
    """A callback that stops or steers the loop of Trainer or Lightning on only some ranks.

    ```python
    def on_step_end(self, args, state, control, **kwargs):
        if state.is_world_process_zero and is_good_enough():
            control.should_training_stop = True
    ```

    It knows Trainer's `control` and Lightning's `trainer.should_stop`, set under a rank test or
    from a rank's own batch, loss or clock. It passes if the callback shares a value among the
    ranks, as `reduce_boolean_decision` does.
    """
    if not script.mentions(DISTRIBUTED):
        return
    assignments = (node for node in script.parents if isinstance(node, ast.Assign))
    # Two flags that are set together are one mistake.
    flags = {script.parents[n]: n for n in assignments if CONTROL.fullmatch(dotted(n.targets[0]))}
    for node in flags.values():
        tests = [outer.test for outer in script.ancestors(node) if isinstance(outer, ast.If)]
        origins = filter(None, map(own_values(script).origin, [node.value, *tests]))
        origin = Origin.RANK if is_under_rank_test(script, node) else next(origins, None)
        if origin and (script.owner(node) or script.scopes(node)[0]) not in _sharing(script):
            cause = "on only some ranks" if origin is Origin.RANK else f"from {origin.value}"
            yield Problem(
                script.location(node),
                f"{quote(dotted(node.targets[0]))} is set {cause}, and the library does not share"
                " it. The ranks then take different steps, and wait for each other.",
                AGREE,
            )


@rule("swallowed-error", page="collective-mismatch", checks=Script)
def swallowed_error(script: Script) -> Iterator[Problem]:
    """An `except` that lets one rank skip `backward`, while the others make it.

    ```python
    model = DistributedDataParallel(model)
    for batch in loader:
        try:
            model(batch).backward()
        except torch.OutOfMemoryError:
            continue
    ```

    In a loop over a loader, running out of memory counts for any other collective too.

    It passes if the handler always raises, or if the ranks then share what happened. So do errors
    that strike every rank alike, such as `ImportError`, `StopIteration` and `KeyboardInterrupt`.
    """
    if not script.mentions(DISTRIBUTED):
        return
    for handler in script.parents:
        if not (isinstance(handler, ast.ExceptHandler) and catches_own_error(script, handler)):
            continue
        if is_under_rank_test(script, handler) or script.scopes(handler)[0] not in _batched(script):
            continue
        skipped = _skipped_after_error(script, handler)
        loop = enclosing_loop(script, handler)
        # Outside training, ranks often run the same work, and so meet the same errors.
        per_batch = isinstance(loop, ast.For) and is_loader(script, loop.iter)
        is_oom = per_batch and re.search(r"(?i)out.?of.?memory", ast.unparse(handler))
        if site := awaited(skipped) if is_oom else skipped.get("backward"):
            yield _problem(
                script,
                handler,
                site,
                f"A rank that meets this error goes on without {_name(site)}. The others wait"
                " there, or pair it with that rank's next step and wait at the end.",
                "Let the error end the job. To skip a bad batch, `all_reduce` a flag before the"
                " forward, and skip it on every rank.",
            )


@rule("uneven-loop", page="final-step-timeout", checks=Script)
def uneven_loop(script: Script) -> Iterator[Problem]:
    """A loop with collectives, over items of which one rank may have fewer than another.

    ```python
    for path in paths[rank::world_size]:
        dist.all_reduce(score(path))
    ```

    It knows a slice or a remainder by rank, a file named by rank, `array_split`, `shard`,
    `split_dataset_by_node`, `split_between_processes` and WebDataset's `split_by_node`, also inside
    a generator, a sampler or an `IterableDataset`, and through a helper that packs the items into
    batches. The loop may be Lightning's or Trainer's, over what your `train_dataloader` returns.
    Shares that are equal by luck are flagged too, since another world size makes them uneven.

    It passes with a `break` in the loop, under `Join` or `no_sync`, with a `DistributedSampler` or
    a prepared loader, and where the items are padded or trimmed by the world size.
    """
    if not script.mentions(DISTRIBUTED) or script.mentions(JOIN):
        return
    for node in script.parents:
        if not (isinstance(node, ast.For | ast.ExceptHandler) and (end := _runs_out(script, node))):
            continue
        iterable, loop = end
        split = uneven_split(script, iterable)
        if split and (site := awaited(control_flow(script).made(*loop.body))):
            yield _problem(script, node, site, _uneven(split, _name(site)), SAME_STEPS)
    yield from _uneven_loaders(script)


def _uneven_loaders(script: Script) -> Iterator[Problem]:
    """Lightning and Trainer loop over what these methods return."""
    for function, loaders in script.returns.items():
        if getattr(function, "name", "") in LOADER_HOOKS and not script.mentions(FIXED_STEPS):
            for loader in loaders:
                if split := uneven_split(script, loader):
                    message = _uneven(split, "the trainer's next `backward`")
                    yield Problem(script.location(loader), message, SAME_STEPS)


def _uneven(split: ast.expr, call: str) -> str:
    return (
        f"Each rank loops over its own share, from {quote(ast.unparse(split))}. If one share is"
        f" shorter, the other ranks wait at {call}."
    )


def _runs_out(script: Script, node: ast.AST) -> tuple[ast.expr, Loop] | None:
    """An iterable, and the loop that ends only when it does: by `for`, or by `StopIteration`."""
    match node, script.parents[node]:
        case ast.For() as loop, _:
            if all(isinstance(jump, ast.Continue) for jump in jumps(script, loop.body)):
                return loop.iter, loop
        case (
            ast.ExceptHandler(type=ast.Name(id="StopIteration"), body=[ast.Break()]),
            ast.Try(body=[ast.Assign(value=ast.Call(func=ast.Name(id="next"), args=[items]))]),
        ):
            outer = enclosing_loop(script, node)
            if isinstance(outer, ast.While) and len([*jumps(script, outer.body)]) == 1:
                return items, outer
    return None


def _decided_by(node: ast.If | ast.While | ast.For) -> list[ast.expr]:
    """A test, or the bounds of a loop's count."""
    if isinstance(node, ast.For):
        return getattr(node.iter, "args", []) if last_name(node.iter) in ("range", "trange") else []
    return [node.test]


def _at_stake(script: Script, node: ast.If | ast.While | ast.For) -> Site | None:
    """A collective that a rank makes, or does not make, according to a test."""
    flow = control_flow(script)
    if not isinstance(node, ast.If):
        return None if script.mentions(JOIN) else awaited(flow.made(*node.body))
    for side, other in ((node.body, node.orelse), (node.orelse, node.body)):
        mine, theirs = flow.made(*side), flow.made(*other)
        if fails(script, side):
            continue
        jump = next(jumps(script, side), None)
        if jump and not any(jumps(script, other)):
            if script.mentions(JOIN) and not isinstance(jump, ast.Continue):
                return None
            theirs |= flow.skipped_by(jump)
            if mine.keys() & theirs.keys() - {"barrier"}:
                return None  # it takes part before it leaves, which may be how the others learn
        elif any(jumps(script, other)):
            mine |= flow.made_after(node)
        if site := awaited({name: site for name, site in theirs.items() if name not in mine}):
            return site
    return None


def _skipped_after_error(script: Script, handler: ast.ExceptHandler) -> Made:
    """The collectives that a rank misses if it alone meets an error, and tells no other."""
    flow, attempt = control_flow(script), script.parents[handler]
    if not isinstance(attempt, ast.Try) or flow.made(handler):
        return {}
    skipped = flow.made(*attempt.body, *attempt.orelse)
    if jump := next(jumps(script, handler.body), None):
        return skipped | flow.skipped_by(jump)
    sets_a_flag = any(isinstance(node, ast.Assign | ast.AugAssign) for node in ast.walk(handler))
    return {} if sets_a_flag and any(map(SHARING.search, flow.made_after(attempt))) else skipped


@remembered
def _batched(script: Script) -> set[Scope]:
    """The scopes that handle batches, to judge by their names. A benchmark's does not."""
    names = (node for node in script.parents if isinstance(node, ast.Name | ast.Attribute))
    words = re.compile(r"(?i)loader|batch|optimizer|model")
    return {script.scopes(node)[0] for node in names if words.search(last_name(node))}


@remembered
def _sharing(script: Script) -> set[ast.AST]:
    """The classes, and the scopes outside any, that share some value among the ranks."""
    calls = filter(control_flow(script).shares, script.calls)
    return {script.owner(call) or script.scopes(call)[0] for call in calls}


def _problem(
    script: Script, node: ast.stmt | ast.ExceptHandler, site: Site, message: str, fix: str
) -> Problem:
    if_sharded = site.collective.kind.if_sharded and not script.mentions(SHARDS)
    note = " That call waits only under DeepSpeed or FSDP." if if_sharded else ""
    return Problem(script.location(node), message + note, fix, if_sharded)


def _name(site: Site) -> str:
    """A collective for a message, with the helper through which it is made."""
    name, called = site.collective.name, site.call.func
    if last_name(called) == name:
        return quote(dotted(called).removeprefix("?."))
    return f"the `{name}` in {quote(ast.unparse(called))}"
