"""Recognise the calls that ranks must make together: collectives, and all that holds them."""

import ast
import re
from typing import Literal, NamedTuple

from runbook.preflight.analysis.roles import DDP, FSDP, Roles, made_as, role
from runbook.preflight.analysis.script import Script
from runbook.preflight.parsers.python import argument, dotted, has_star_kwargs, last_name

# Who takes part: every rank, those that read different data, those that share each layer, those
# along some side of a device mesh, or ranks that are not known.
Group = Literal["world", "replicas", "tensor", "mesh", "unknown"]


class Kind(NamedTuple):
    saves: bool = False
    if_sharded: bool = False  # it holds collectives under DeepSpeed or FSDP, and none under DDP


class Collective(NamedTuple):
    name: str  # such as `all_reduce`; calls on different ranks match if it is the same
    kind: Kind = Kind()
    group: Group = "world"


DIST = r"(torch\.distributed(\.distributed_c10d)?|deepspeed\.comm(\.comm)?|dist)"
CHECKPOINT = r"torch\.distributed\.checkpoint(\.\w+)?"

# Matched against a call's full name. A method is named by its object's role, as in `engine.step`.
KINDS: dict[Kind, str] = {
    Kind(): "|".join(
        (
            rf"{DIST}\.(all_reduce|all_gather|all_to_all|reduce|broadcast|gather|scatter)"
            r"(_scatter)?(_object|_object_list|_into_tensor|_tensor|_single|_coalesced)?",
            rf"{DIST}\.(barrier|monitored_barrier|new_group|new_subgroups)",
            rf"{DIST}\.(device_mesh\.)?init_device_mesh|{DDP}",
            r"horovod\.\w+\.(all(reduce|gather)|broadcast)\w*",
            r"(accelerator|accelerate\.utils(\.operations)?)"
            r"\.(gather|gather_object|reduce|broadcast|broadcast_object_list|pad_across_processes)",
            r"(.*\.)?(wait_for_everyone|gather_for_metrics|(local_)?main_process_first)",
            r"accelerator\.check_trigger|(.*\.)?reduce_boolean_decision",
            r"(fabric|strategy)\.(barrier|broadcast|all_gather|all_reduce|reduce)",
            r"trainer\.(train|evaluate|predict)|pl_module\.all_gather|metric\.compute",
            r"(engine|accelerator|fabric)\.backward|(engine|zero)\.step|fsdp\.clip_grad_norm_",
            r"lightning\.(fit|validate|test|predict)",
            r"deepspeed\.initialize|(.*\.)?(full_tensor|redistribute)|fsdp2\.unshard",
        )
    ),
    Kind(saves=True): "|".join(
        (
            r"engine\.(save|load)_checkpoint|(.*\.)?(save_16bit_model|consolidate_state_dict)",
            rf"{CHECKPOINT}\.(save|async_save|load|save_state_dict|load_state_dict)",
            rf"{FSDP}\.(summon_full_params|(full_|sharded_)?optim_state_dict)|fsdp\.state_dict",
            r"fabric\.(save|load)|lightning\.save_checkpoint",
        )
    ),
    Kind(saves=True, if_sharded=True): "|".join(
        (
            r"accelerator\.(save_state|load_state|save_model|get_state_dict)",
            r"trainer\.(save_model|push_to_hub)|trl\.(.*\.)?unwrap_model_for_generation",
            rf"{CHECKPOINT}\.get_(model_|optimizer_)?state_dict",
            r"deepspeed\.(.*\.)?GatheredParameters",
        )
    ),
}
# Most projects wrap the collectives, and keep their names. This is for a wrapper out of sight.
WRAPPER = re.compile(
    r"(.*\.)?((global_|dist_)?barrier|all_reduce|all_gather|(all_gather|broadcast)_object(_list)?"
    r"|synchronize_between_processes)|(.*\.)?(comm|dist\w*)\.synchronize"
)
WORDS = re.compile(  # a quick filter: every name above contains one of these
    r"(?i)reduce|gather|all_to_all|broadcast|scatter|barrier|group|across|everyone|process_first"
    r"|train|evaluate|predict|backward|step|initialize|save|load|state_dict|summon|compute"
    r"|clip_grad|full_tensor|mesh|ddp|parallel|trigger|push|unwrap|synchronize"
    r"|redistribute|unshard|^(fit|validate|test)$"
)
SUBGROUP = re.compile(r"(?i)group|mesh|parallel|comm\b(?!\.sync)|\*\*|(\b|_)(pg|[cdepst]p)(\b|_)")
OF_DTENSOR = ("full_tensor", "redistribute")
WORLD = re.compile(r"WORLD|(get_)?(global|world)_group")
REPLICAS = re.compile(r"(?i)data_parallel|(\b|_)dp(\b|_)")
BARRIERS = (
    "monitored_barrier",
    "global_barrier",
    "dist_barrier",
    "wait_for_everyone",
    "synchronize",
)

# Signs that `backward` reduces gradients, in a file that may get its model from another.
DATA_PARALLEL = (
    r"\b(DistributedDataParallel|FullyShardedDataParallel|DDP|FSDP|fully_shard|DistributedSampler"
    r"|no_sync|synchronize_between_processes|sampler\.set_epoch|deepspeed\.initialize"
    r"|Accelerator|accelerator\.backward|fabric\.backward|DDPStrategy|FSDPStrategy)\("
    r"|strategy=.(ddp|fsdp|deepspeed)"
)
# Signs that a file is part of a job with several ranks.
DISTRIBUTED = (
    r"\bdist\.|[._]distributed\b|distributed[._]\w|accelerator\.|fabric\.|deepspeed|sync_dist|is_global_zero"
    rf"|is_(world|local)_process_zero|\bddp_|\bfsdp|{DATA_PARALLEL}"
)
ZERO_3 = r"""["']stage["']: *3\b"""
# Signs that a script itself shards its model.
SHARDS = rf"\b(fully_shard|FSDP|FullyShardedDataParallel(Plugin)?|DeepSpeedPlugin)\(|{ZERO_3}"


def as_collective(script: Script, call: ast.Call, passed: Roles) -> Collective | None:
    """The collective that a call makes, or that the library makes inside it."""
    method = last_name(call)
    if method in ("log", "log_dict"):
        return Collective("sync_dist") if _syncs_log(script, call) else None
    if method == "generate" and script.constants(argument(call, "synced_gpus")) == {True}:
        return Collective("generate")
    if method == "backward" and script.mentions(DATA_PARALLEL):
        return None if _is_under_no_sync(script, call) else Collective("backward")
    if forward := _forward(script, call, passed):
        return forward
    if not WORDS.search(script.imports.get(method, method)):
        return None
    owner = role(script, call.func.value, passed) if isinstance(call.func, ast.Attribute) else None
    name = f"{owner}.{method}" if owner else script.name(call)
    short = "barrier" if method in BARRIERS else name.rpartition(".")[2]
    for kind, pattern in KINDS.items():
        if re.fullmatch(pattern, name):
            if method in OF_DTENSOR and _is_under_a_type_test(script, call):
                kind = Kind(if_sharded=True)
            return Collective(short, kind, _group(script, call))
    if WRAPPER.fullmatch(script.name(call)) and not script.helper(call):
        return Collective(short, group=_wrapper_group(script, call))
    return None


def as_property(script: Script, node: ast.Attribute) -> Collective | None:
    """The collective that reading a property makes."""
    broadcasts = node.attr == "log_dir" and role(script, node.value, {}) == "lightning"
    return Collective("broadcast") if broadcasts else None


def _is_under_no_sync(script: Script, call: ast.Call) -> bool:
    blocks = (outer for outer in script.ancestors(call) if isinstance(outer, ast.With))
    return any(last_name(item.context_expr) == "no_sync" for b in blocks for item in b.items)


def _is_under_a_type_test(script: Script, call: ast.Call) -> bool:
    """As in a helper that takes plain tensors too."""
    tests = (n.test for n in script.ancestors(call) if isinstance(n, ast.If | ast.IfExp))
    return any(re.search(r"DTensor|full_tensor", ast.unparse(test)) for test in tests)


def _syncs_log(script: Script, call: ast.Call) -> bool:
    """Whether Lightning reduces a logged value over the ranks."""
    syncs = script.constants(argument(call, "sync_dist")) == {True}
    return syncs and script.constants(argument(call, "rank_zero_only")) <= {False}


def _forward(script: Script, call: ast.Call, passed: Roles) -> Collective | None:
    match None if isinstance(call.func, ast.Call) else made_as(script, call.func, passed):
        case "fsdp" | "fsdp2":
            return Collective("forward")
        case "tensor_parallel":
            return Collective("forward", group="tensor")
        case "engine" if script.mentions(ZERO_3):
            return Collective("forward")
        case "ddp_with_buffers":
            return Collective("buffers")
    return None


def _wrapper_group(script: Script, call: ast.Call) -> Group:
    """All ranks, unless the call speaks of a group, or its object may be a group of its own."""
    path = dotted(call.func).split(".")
    is_global = path[0] in script.imports or "strategy" in path or path[-1].endswith("processes")
    is_plain = len(call.args) <= 2 and not SUBGROUP.search(ast.unparse(call))
    return "world" if is_global and is_plain and script.mentions(DISTRIBUTED) else "unknown"


def _group(script: Script, call: ast.Call) -> Group:
    method = last_name(call)
    if any(
        argument(call, name) for name in ("no_dist", "use_local_synchronization", "process_set")
    ):
        return "unknown"
    if method in OF_DTENSOR:
        return "tensor" if script.mentions(r"parallelize_module\(") else "mesh"
    groups = [argument(call, name) for name in ("group", "process_group", "device_mesh")]
    if method == "new_group" or not (any(groups) or re.match(rf"{DIST}\.", script.name(call))):
        return "world"
    groups += [a for a in call.args if re.search(r"group|\bpg\b|_pg\b", ast.unparse(a))]
    if method == "barrier":
        groups += [argument(call, "group", 0)]
    group = next(
        (group for group in groups if group and not WORLD.fullmatch(last_name(group))), None
    )
    if group is None:
        return "unknown" if has_star_kwargs(call) else "world"
    of_mesh = last_name((script.assigned(group) or [group])[0]) == "get_group"
    if of_mesh and script.mentions(r"(?i)mesh"):
        return "mesh"
    return "replicas" if REPLICAS.search(ast.unparse(group)) else "unknown"
