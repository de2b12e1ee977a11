"""Rules about a model whose `forward` differs between the ranks."""

import ast
import re
from collections.abc import Iterator

from runbook.preflight.analysis.control_flow import jumps
from runbook.preflight.analysis.own_values import own_values
from runbook.preflight.analysis.script import MAX_DEPTH, Script
from runbook.preflight.parsers.python import Function, dotted, last_name, parameters
from runbook.preflight.registry import Problem, rule
from runbook.preflight.result import quote

WRAPS_IN_DDP = r"\b(DDP|DistributedDataParallel)\("
TOLERATES_UNUSED = r"find_unused_parameters(?!\s*=\s*False)"
READS_VALUES = ("any", "all", "sum", "mean", "max", "min", "item", "count_nonzero")
HAS_PARAMETERS = re.compile(r"\b(Linear|Conv\w*|Embedding\w*|LayerNorm|LSTM|GRU|\w*Attention)\(")


@rule("skipped-module", page="unused-parameters", checks=Script)
def skipped_module(script: Script) -> Iterator[Problem]:
    """A `forward` that calls one of its modules only for some batches, under DDP or FSDP2.

    ```python
    class Model(torch.nn.Module):
        def __init__(self):
            self.vision = torch.nn.Linear(8, 8)

        def forward(self, x, has_image):
            if has_image.any():
                x = self.vision(x)
            return x


    model = DistributedDataParallel(Model())
    ```

    The class and its wrapping must be in one file. It passes with `find_unused_parameters`, unless
    that very module is given to `fully_shard`, and if `forward` uses the module elsewhere too.
    """
    in_ddp = script.mentions(WRAPS_IN_DDP) and not script.mentions(TOLERATES_UNUSED)
    for node in script.parents if in_ddp or script.mentions(r"fully_shard\(") else ():
        if not isinstance(node, ast.If) or not _depends_on_the_batch(script, node.test):
            continue
        for module in _skipped(script, node):
            if (sharded := _is_sharded(script, module)) or in_ddp:
                awaited = "all-gather of its parameters" if sharded else "gradients"
                yield Problem(
                    script.location(node),
                    f"Each rank decides {quote(ast.unparse(node.test))} alone, and may skip"
                    f" {quote(dotted(module))}. The others then wait for its {awaited}.",
                    "Call the module on every rank, with an empty or a masked input."
                    + ("" if sharded else " Or pass `find_unused_parameters=True`."),
                )
                break


def _depends_on_the_batch(script: Script, test: ast.expr) -> bool:
    forward = script.scopes(test)[0]
    if not (isinstance(forward, Function) and forward.name == "forward"):
        return False
    calls = (node for node in ast.walk(test) if isinstance(node, ast.Call))
    reads = (call for call in calls if last_name(call) in READS_VALUES)
    inputs = set(parameters(forward)) - {"self"}
    from_input = any(_comes_from(script, read.func, inputs) for read in reads)
    return from_input or bool(own_values(script).origin(test))


def _comes_from(script: Script, node: ast.expr, inputs: set[str], depth: int = 0) -> bool:
    names = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
    values = (value for name in names for value in script.assigned(name)[:1] if depth < MAX_DEPTH)
    return any(name.id in inputs for name in names) or any(
        _comes_from(script, value, inputs, depth + 1) for value in values
    )


def _skipped(script: Script, branch: ast.If) -> Iterator[ast.Attribute]:
    """The modules with parameters that `forward` calls on one side of a test, and nowhere else."""
    forward = script.scopes(branch)[0]
    block: list[ast.stmt] = getattr(script.parents[branch], "body", [])
    rest = block[block.index(branch) + 1 :] if branch in block else []
    other = [*branch.orelse, *(rest if any(jumps(script, branch.body)) else ())]
    for side in (branch.body, other):
        inside = {node for statement in side for node in ast.walk(statement)}
        outside = [node for node in ast.walk(forward) if node not in inside]
        used = {dotted(module) for node in outside if (module := _module_of(script, node))}
        called = (module for node in inside if (module := _module_of(script, node)))
        for module in sorted(called, key=lambda module: (module.lineno, module.col_offset)):
            if dotted(module) not in used and _has_parameters(script, module):
                yield module


def _module_of(script: Script, node: ast.AST) -> ast.Attribute | None:
    """The `self.x` behind `self.x(h)`, `self.x[i](h)`, `self.x.parameters()` or a loop over it."""
    if not isinstance(node, ast.Call):
        return None
    holder = node.func
    for loop in script.ancestors(node) if isinstance(holder, ast.Name) else ():
        if isinstance(loop, ast.For) and dotted(node.func) in map(dotted, ast.walk(loop.target)):
            holder = loop.iter
    fields = (each for each in ast.walk(holder) if isinstance(each, ast.Attribute))
    return next((field for field in fields if dotted(field.value) == "self"), None)


def _has_parameters(script: Script, module: ast.Attribute) -> bool:
    made = [node for value in script.assigned(module) for node in ast.walk(value)]
    classes = (script.definition(node.func) for node in made if isinstance(node, ast.Call))
    code = [*made[:1], *(definition for _, definition in filter(None, classes))]
    return any(HAS_PARAMETERS.search(ast.unparse(node)) for node in code)


def _is_sharded(script: Script, module: ast.Attribute) -> bool:
    """Whether `fully_shard` is given this field, or each of its items."""
    for call in (call for call in script.calls if last_name(call) == "fully_shard"):
        loops = [outer.iter for outer in script.ancestors(call) if isinstance(outer, ast.For)]
        if any(module.attr == last_name(n) for e in (*call.args, *loops) for n in ast.walk(e)):
            return True
    return False
