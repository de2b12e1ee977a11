"""Find the values that each rank has for itself: its batch, its loss, its clock.

A value is traced back through variables, arithmetic and helpers. The trace ends, with no answer, at
any function that is out of sight, because that function may reduce the value over the ranks.
"""

import ast
import re
from collections.abc import Iterable
from enum import Enum
from itertools import islice, takewhile

from runbook.preflight.analysis import uses
from runbook.preflight.analysis.collectives import DATA_PARALLEL
from runbook.preflight.analysis.control_flow import control_flow, enclosing_loop, fails, is_repeated
from runbook.preflight.analysis.iterables import is_loader, sampler_of, sources, splits
from runbook.preflight.analysis.lengths import selection
from runbook.preflight.analysis.rank_values import (
    evaluate,
    is_under_rank_test,
    mentions_rank,
    varies,
)
from runbook.preflight.analysis.roles import made_as
from runbook.preflight.analysis.script import Script, Value, remembered
from runbook.preflight.parsers.python import Function, Scope, dotted, last_name, parameters


class Origin(Enum):
    """Where a value comes from, in the words of a message."""

    DATA = "its own batch"
    LOSS = "its own loss"
    PART = "its own part of what is then gathered or reduced"
    CLOCK = "its own clock"
    TIMING = "how far its own background work has come"
    RANDOM = "its own random numbers"
    SIGNAL = "a signal or a stop file, which ranks notice at different steps"
    ERROR = "an error that it alone may have met"
    RANK = "a value that only some ranks set"
    AGREED = "a collective"


MAX_STEPS = 32  # from a test back to where its value starts
CLOCK = re.compile(r"time\.(time|monotonic|perf_counter)(_ns)?|datetime\.datetime\.(utc)?now")
COUNT = re.compile(r"(\w+_)?(count|tokens|samples)|n(um)?_valid\w*")
RANDOM = re.compile(
    r"(random|numpy\.random|torch)\.(random|rand|randn|randint|uniform|choice|multinomial)"
)
# Variables that are a rank's own if nothing else is known of them, unless they sound agreed.
LOSS, MASK = re.compile(r"(?i)(\w+_)?loss"), re.compile(r"(?i)(\w+_)?masks?")
SOUNDS_AGREED = re.compile(r"(?i)avg|mean|reduc|global|gather|all_|sync|val|eval|best|epoch")
PROGRESS = ("done", "is_alive", "is_completed")  # of a future, a thread or a request
IGNORED = re.compile(r"(?i)-100|[\w.]*ignore_index")  # only a batch's labels are compared with it
EXISTS = ("exists", "isfile", "is_file")
STOP_FILE = re.compile(r"(?i)(\b|_)(stop|shutdown)")
ARITHMETIC = re.compile(
    r"(torch|numpy|math)\.(?!distributed|load|is_|numel|.*_like$).*"
    r"|abs|all|any|bool|float|int|max|min|round|sum"
)
MODEL = re.compile(r"(?i)\w*(model|net|criterion|loss_f\w+)|ddp|self|forward|module")
# What is the same for every rank's batch, as a rule.
LAYOUT = re.compile(r"shape|size|numel|n?dim|dtype|device|keys|requires_grad|is_\w+")
# Methods to which Lightning or Trainer hands a rank's batch, and the names of that parameter.
STEP_HOOKS = re.compile(r"(training|validation|test|prediction)_step|compute_loss")
BATCH = ("batch", "inputs")
# Errors that depend on a rank's data, memory or disk. Others, such as ImportError, strike all.
OWN_ERRORS = re.compile(
    r"(Base)?Exception|\w*(Runtime|Memory|Value|OS|IO|FileNotFound|Decode|Image|FloatingPoint"
    r"|LinAlg|Index|ZeroDivision|Assertion)Error"
)

Variable = ast.Name | ast.Attribute


class OwnValues:
    """Traces the expressions of one script."""

    def __init__(self, script: Script) -> None:
        self._script, self._flow = script, control_flow(script)
        self._known: dict[ast.AST, Origin | None] = {}
        self._steps = 0

    def origin(self, node: ast.expr) -> Origin | None:
        """What makes a value differ between ranks. None if it is agreed on, or is not known."""
        found = self._trace(node)
        return None if found is Origin.AGREED else found

    def _trace(self, node: ast.expr) -> Origin | None:
        if node not in self._known and self._steps < MAX_STEPS:
            self._known[node] = None  # ends a cycle
            self._steps += 1
            self._known[node] = self._expression(node)
            self._steps -= 1
        return self._known.get(node)

    def _any(self, nodes: Iterable[ast.expr]) -> Origin | None:
        """The origin of a result: own if any of its operands is."""
        found = [origin for node in nodes if (origin := self._trace(node))]
        return min(found, key=lambda origin: origin is Origin.AGREED, default=None)

    def _expression(self, node: ast.expr) -> Origin | None:
        match node:
            case ast.Name() | ast.Attribute():
                return self._variable(node)
            case ast.Call():
                return self._call(node)
            case ast.Compare():
                return self._comparison(node)
            case ast.BoolOp():  # in `mine or anyones`, the reduced flag may already include mine
                agreed = Origin.AGREED in map(self._trace, node.values)
                either = isinstance(node.op, ast.Or)
                return Origin.AGREED if agreed and either else self._any(node.values)
            case ast.BinOp():
                return self._any([node.left, node.right])
            case ast.IfExp():  # in `reduced if distributed else mine`, mine is for a lone process
                sides = [node.body, node.orelse]
                agreed = Origin.AGREED in map(self._trace, sides) and not self.origin(node.test)
                return Origin.AGREED if agreed else self._any([node.test, *sides])
            case ast.List() | ast.Tuple():
                return self._any(node.elts)
            case ast.Subscript() if splits(self._script, node):
                return Origin.DATA
            case ast.Subscript():
                if uses.is_given_to(self._script, node, uses.shares):
                    return Origin.AGREED
                return self._trace(node.value) or self._by_use(node, 0)
            case ast.UnaryOp(op=ast.Not(), operand=items) if self._is_list_to_gather(items):
                return Origin.PART
            case (
                ast.UnaryOp(operand=inner)
                | ast.NamedExpr(value=inner)
                | ast.ListComp(elt=inner)
                | ast.GeneratorExp(elt=inner)
                | ast.DictComp(value=inner)
            ):
                return self._trace(inner)
        return None

    def _comparison(self, node: ast.Compare) -> Origin | None:
        match node:
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                # A collate function may drop a whole batch, and only rank 0 may have a logger.
                # Other Nones are likely settings.
                loop, origin = self._loop_over(node.left), self._trace(node.left)
                is_batch = loop and dotted(_item(self._script, loop)) == dotted(node.left)
                is_set_here = origin is Origin.RANK and self._script.assigned(node.left)
                return origin if is_batch or is_set_here else None
            case (
                ast.Compare(ops=[ast.In() | ast.NotIn()])
                | ast.Compare(comparators=[ast.Constant(value=str())])
            ):
                return None  # a batch's keys and kind are the same everywhere, as a rule
            case ast.Compare(comparators=[other]) if IGNORED.fullmatch(ast.unparse(other)):
                return self._trace(node.left) or Origin.DATA
            case ast.Compare() if measured := _measured(node):
                origin = self._trace(measured)
                if origin is None and self._is_part(measured, node):
                    return Origin.PART
                return Origin.DATA if origin is Origin.DATA else None
        origin = self._any([node.left, *node.comparators])
        is_count = getattr(node.comparators[0], "value", None) == 0 and COUNT.fullmatch(
            dotted(node.left)
        )
        if origin is None and is_count and uses.is_collected_later(self._script, node.left):
            return Origin.PART
        return origin

    def _call(self, call: ast.Call) -> Origin | None:
        script, name, method = self._script, self._script.name(call), last_name(call)
        given = [*call.args, *(keyword.value for keyword in call.keywords if not keyword.arg)]
        if CLOCK.fullmatch(name):
            return Origin.CLOCK
        if method in PROGRESS and not call.args and isinstance(call.func, ast.Attribute):
            return None if script.helper(call) else Origin.TIMING
        if drawn := RANDOM.fullmatch(name):
            return Origin.RANDOM if _draws_differ(script, drawn[1]) else None
        if self._flow.shares(call):
            return Origin.AGREED
        if method in EXISTS:
            return Origin.SIGNAL if STOP_FILE.search(ast.unparse(call)) else None
        if name == "next" and call.args:
            is_own = self._is_own_loader(call.args[0], enclosing_loop(script, call))
            return Origin.DATA if is_own else None
        if ARITHMETIC.fullmatch(name):
            return self._any([*given, *(item for one in given for item in self._added_to(one))])
        if MODEL.fullmatch(method) and self._any(given) in (Origin.DATA, Origin.LOSS):
            return Origin.LOSS
        if script.helper(call):
            return _returned(script.results(call)) or self._stopper(call.func)
        if isinstance(call.func, ast.Attribute) and not LAYOUT.fullmatch(method):
            origin = self._trace(call.func.value)
            is_part = method == "any" and uses.is_collected_later(script, call.func.value)
            return origin or (Origin.PART if is_part else None)
        return None

    def _variable(self, node: Variable) -> Origin | None:
        script = self._script
        if isinstance(node, ast.Attribute) and LAYOUT.fullmatch(node.attr):
            return None
        values = script.assigned(node)
        set_at = values[0].lineno if values else 0
        # A field may be shared by any method, at any time.
        lines = (0, None) if dotted(node).startswith("self.") else (set_at, node.lineno)
        if self._is_shared(node, *lines):
            return Origin.AGREED
        if (loop := self._loop_over(node)) and set_at < loop.iter.lineno:
            return self._item_of(loop, node)
        if values:
            is_flag = last_name(node) in uses.signal_flags(script) and all(
                map(_is_constant, values)
            )
            found = Origin.SIGNAL if is_flag else self._assigned(node, values)
        elif isinstance(node, ast.Attribute):
            found = self._field(node)
        else:
            found = self._parameter(node)
        return found or self._by_use(node, set_at) or self._by_name(node)

    def _by_name(self, node: Variable) -> Origin | None:
        """The origin of a loss that is tested for NaN, or of a mask whose entries are counted."""
        if not isinstance(node, ast.Name) or SOUNDS_AGREED.search(node.id):
            return None
        outer = islice(self._script.ancestors(node), 2)
        asked = {last_name(call) for call in outer if isinstance(call, ast.Call)}
        if LOSS.fullmatch(node.id) and asked & {"isnan", "isinf", "isfinite"}:
            return Origin.LOSS if self._script.mentions(DATA_PARALLEL) else None
        return Origin.DATA if MASK.fullmatch(node.id) and asked & {"any", "all", "sum"} else None

    def _is_part(self, measured: ast.expr, test: ast.Compare) -> bool:
        """Whether what is tested for being empty goes into a collective, or a mask picked it."""
        is_empty = getattr(test.comparators[0], "value", None) == 0
        selected = is_empty and selection(self._script, measured)
        return bool(selected) or uses.is_collected_later(self._script, measured)

    def _by_use(self, node: ast.expr, set_at: int) -> Origin | None:
        """The origin of a value from a function out of sight, by what is done with the value."""
        if not self._script.mentions(DATA_PARALLEL):
            return None
        if uses.is_given_to(self._script, node, uses.backward, set_at):
            return Origin.LOSS
        is_input = set_at and uses.is_given_to(self._script, node, uses.forward, set_at)
        return Origin.DATA if is_input else None

    def _field(self, node: ast.Attribute) -> Origin | None:
        """The origin of an attribute that is not assigned here."""
        if node.attr in uses.signal_flags(self._script):
            return Origin.SIGNAL
        if node.attr == "avg":  # of a meter
            return self._any(self._added_to(node.value))
        return self._stopper(node) or self._trace(node.value)

    def _parameter(self, node: ast.Name) -> Origin | None:
        function = self._script.scopes(node)[0]
        if not (isinstance(function, Function) and node.id in parameters(function)):
            return None
        if node.id in BATCH and STEP_HOOKS.fullmatch(function.name):
            return Origin.DATA
        # The answer must hold for each caller.
        found = [*map(self._trace, self._script.passed(node))]
        return (
            Origin.AGREED if Origin.AGREED in found else found[0] if found and all(found) else None
        )

    def _stopper(self, node: ast.expr) -> Origin | None:
        """The origin of `stopper.should_stop` or `stopper(loss)`, from what the object is told."""
        if not re.search(r"(?i)stop", last_name(node)):
            return None
        holder = node.value if isinstance(node, ast.Attribute) else node
        calls = [
            c for c in uses.calls_of(self._script, holder) if c.args and dotted(holder) != "self"
        ]
        if calls and all(is_under_rank_test(self._script, call) for call in calls):
            return Origin.RANK
        return self._any(call.args[0] for call in calls if self._script.helper(call))

    def _is_list_to_gather(self, node: ast.expr) -> bool:
        appended = "append" in map(last_name, uses.calls_of(self._script, node))
        return appended and uses.is_collected_later(self._script, node)

    def _added_to(self, node: ast.expr) -> list[ast.expr]:
        """What is appended to a list, or given to a meter of the user's own."""
        if self._is_shared(node, 0, None):
            return []
        return [
            call.args[0]
            for call in uses.calls_of(self._script, node)
            if call.args
            if last_name(call) == "append"
            or (last_name(call) == "update" and self._script.helper(call))
        ]

    def _assigned(self, use: Variable, values: list[ast.expr]) -> Origin | None:
        """The origin of what was assigned to a variable, or of the test that let it be assigned."""
        script = self._script
        loop = enclosing_loop(script, use)
        if loop and _is_constant(values[0]):  # a flag, which an earlier turn may set
            later = script.assigned_in(loop, use)
            if later and self._is_shared(use, later[-1].lineno, loop.end_lineno):
                return Origin.AGREED
            values = later + values
        found = []
        for value in values:
            statement = script.parents[value]
            position = script.position(use, value)
            if isinstance(statement, ast.AugAssign):
                origin = self._trace(statement.value)
            elif position is not None and isinstance(value, ast.Call) and script.helper(value):
                shared = self._flow.shares(value)
                origin = Origin.AGREED if shared else _returned(script.results(value, position))
            else:
                origin = self._trace(value)
            if origin is Origin.AGREED or self._is_agreed_otherwise(value, values):
                return Origin.AGREED
            found.append(origin or self._condition(value, use, values))
            if not (isinstance(statement, ast.AugAssign) or _is_constant(value)):
                break  # it replaces all that came before
        return next(filter(None, found), None)

    def _is_agreed_otherwise(self, value: ast.expr, values: list[ast.expr]) -> bool:
        """Whether the other side of an `if` that all ranks take alike sets it from a collective."""
        parents = self._script.parents
        branch = parents[parents[value]]
        if not isinstance(branch, ast.If) or parents[value] not in branch.orelse:
            return False
        others = (other for other in values if parents[other] in branch.body)
        return Origin.AGREED in map(self._trace, others) and not self.origin(branch.test)

    def _condition(self, value: ast.expr, use: Variable, values: list[ast.expr]) -> Origin | None:
        """The origin of a test that stands over an assignment, and not over the variable's use."""
        script = self._script
        is_counter = isinstance(script.parents[value], ast.AugAssign)
        # A value that is computed in two places may well come out the same.
        computed = [v for v in values if not _is_constant(v)]
        if not (is_counter or _is_constant(value) or computed == [value] != values):
            return None
        around_use = {*script.ancestors(use)}
        above = takewhile(lambda outer: not isinstance(outer, Scope), script.ancestors(value))
        blocks = [outer for outer in above if outer not in around_use]
        if any(varies(evaluate(script, b.test)) for b in blocks if isinstance(b, ast.If)):
            return Origin.RANK
        for outer in blocks:
            if isinstance(outer, ast.ExceptHandler) and catches_own_error(script, outer):
                is_flag = isinstance(getattr(value, "value", None), bool)
                return Origin.ERROR if is_flag or is_counter else None
            if isinstance(outer, ast.If) and (found := self.origin(outer.test)):
                return found
        return None

    def _is_shared(self, node: ast.expr, first: int, last: int | None) -> bool:
        """Whether a collective is given a variable, or the object that holds it, on some lines."""
        if dotted(node) != "self" and uses.is_given_to(
            self._script, node, uses.shares, first, last
        ):
            return True
        return isinstance(node, ast.Attribute) and self._is_shared(node.value, first, last)

    def _loop_over(self, node: ast.expr) -> ast.For | ast.comprehension | None:
        """The loop or comprehension that sets a variable."""
        for outer in self._script.ancestors(node) if isinstance(node, ast.Name) else []:
            for loop in [outer] if isinstance(outer, ast.For) else getattr(outer, "generators", []):
                if dotted(node) in map(dotted, ast.walk(loop.target)):
                    return None if loop.iter in (node, *self._script.ancestors(node)) else loop
        return None

    def _item_of(self, loop: ast.For | ast.comprehension, node: Variable) -> Origin | None:
        if dotted(node) not in map(dotted, ast.walk(_item(self._script, loop))):
            return None  # an index or a key
        if self._is_own_loader(loop.iter, loop):
            return Origin.DATA
        return self._trace(loop.iter)

    def _is_own_loader(self, iterable: ast.expr, loop: ast.AST | None) -> bool:
        """Whether ranks get different batches. For evaluation, all often read the same."""
        prepared = any(made_as(*source, {}) for source in sources(self._script, iterable))
        if sampler_of(self._script, iterable) or (prepared and is_loader(self._script, iterable)):
            return True
        made = self._flow.made(loop) if loop and is_loader(self._script, iterable) else {}
        return "backward" in made or any("gather" in name for name in made)


@remembered
def own_values(script: Script) -> OwnValues:
    return OwnValues(script)


def catches_own_error(script: Script, handler: ast.ExceptHandler) -> bool:
    """Whether a handler in a loop goes on after an error that may strike one rank alone."""
    if fails(script, handler.body) or not is_repeated(script, handler):
        return False
    caught = getattr(handler.type, "elts", [handler.type])
    return any(error is None or OWN_ERRORS.fullmatch(last_name(error)) for error in caught)


@remembered
def _draws_differ(script: Script, library: str) -> bool:
    """Whether a script seeds a library by the rank, or starts a job and seeds nothing."""
    seeds = [call for call in script.calls if re.search(r"(?i)seed", last_name(call))]
    own = [c for c in seeds if script.name(c).startswith(library) or "." not in dotted(c.func)]
    if not seeds:
        return script.mentions(r"init_process_group\(|Accelerator\(")
    last = max(own, key=lambda call: call.lineno, default=None)
    return last is not None and any(mentions_rank(script, seed) for seed in last.args)


def _returned(results: list[Value]) -> Origin | None:
    """The origin of a helper's results. Which constant it returns depends on the test above."""
    for script, value in results:
        holder = script.parents[script.parents[value]]
        if isinstance(holder, ast.If) and ast.unparse(value) in ("True", "False"):
            value = holder.test
        if found := own_values(script).origin(value):
            return found
    return None


def _item(script: Script, loop: ast.For | ast.comprehension) -> ast.expr:
    """A loop's target without its index or key: the `batch` in `step, batch`."""
    wrappers = {last_name(node) for _, node in sources(script, loop.iter)}
    if isinstance(loop.target, ast.Tuple) and wrappers & {"enumerate", "items"}:
        return loop.target.elts[-1]
    return loop.target


def _measured(test: ast.Compare) -> ast.expr | None:
    """The `x` in a test for an empty or a long one: `len(x) == 0`, `x.shape[1] > limit`."""
    match test.left:
        case (
            ast.Call(func=ast.Attribute(value=inner, attr="size"), args=[ast.Constant(value=1)])
            | ast.Subscript(value=ast.Attribute(value=inner, attr="shape"), slice=ast.Constant(1))
        ) if isinstance(test.ops[0], ast.Gt | ast.GtE):
            return inner
        case (
            ast.Call(func=ast.Name(id="len"), args=[inner])
            | ast.Call(func=ast.Attribute(value=inner, attr="numel" | "size"))
            | ast.Subscript(value=ast.Attribute(value=inner, attr="shape"))
        ) if getattr(test.comparators[0], "value", None) == 0:
            return inner
    return None


def _is_constant(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant)
