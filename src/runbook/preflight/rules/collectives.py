"""Rules about collectives and saves that only some ranks reach."""

import ast
from collections.abc import Iterator

from runbook.preflight.analysis.collectives import SHARDS
from runbook.preflight.analysis.rank_branches import PartialCall, partial_calls
from runbook.preflight.analysis.script import Script
from runbook.preflight.registry import Problem, rule
from runbook.preflight.result import quote


@rule("partial-collective", page="collective-mismatch", checks=Script)
def partial_collective(script: Script) -> Iterator[Problem]:
    """A collective that only some ranks reach.

    ```python
    if dist.get_rank() == 0:
        dist.all_reduce(loss)
    ```

    It may stand under a rank test, in its `else`, after only some ranks return, break or exit, or
    in Lightning's `prepare_data`. Logging on rank 0 passes. So do the same collective on both sides
    of the test, and "rank 0 first" between two barriers, and an endless loop in which the other
    ranks take rank 0's orders.

    These hold collectives too, and count:

    - `backward` in a data-parallel script, and a step of DeepSpeed or `ZeroRedundancyOptimizer`
    - a forward under FSDP or ZeRO-3, or under `parallelize_module` by a part of its group
    - a forward under DDP, if the model shows buffers, such as BatchNorm's, and the others go on to
      a barrier or another collective before their next forward
    - Lightning's `test`, `all_gather`, `log(sync_dist=True)` and `trainer.log_dir`
    - torchmetrics' `compute`, and `generate(synced_gpus=True)`
    - a call named like a collective, such as `utils.barrier()`, whose source is out of sight
    - wrapping a model in DDP, `new_group`, and on rank 0 alone, a mesh's collective
    - `full_tensor()` and `redistribute()`, marked `if-sharded` under a test of the tensor's type
    """
    for call in partial_calls(script):
        if not call.collective.kind.saves:
            what, fix = "It", "Keep only the printing or writing under the rank test."
            if call.collective.name == "buffers":
                what, fix = "DDP's broadcast of the buffers", "On one rank, use `model.module`."
            if_sharded = call.collective.kind.if_sharded and not script.mentions(SHARDS)
            what = "If the tensor is sharded, it" if if_sharded else what
            yield Problem(
                script.location(call.site),
                f"{_describe(call)} {what} waits for the others, or pairs with whatever they call"
                " next.",
                f"Call it on every rank. {fix}",
                if_sharded,
            )


@rule("partial-save", page="rank0-only-save", checks=Script)
def partial_save(script: Script) -> Iterator[Problem]:
    """A save that holds collectives, and that only some ranks reach.

    ```python
    if dist.get_rank() == 0:
        engine.save_checkpoint(folder)
    ```

    It knows the saves of DeepSpeed, FSDP, Accelerate, Trainer, Lightning and
    `torch.distributed.checkpoint`. `torch.save` of a plain state dict on rank 0 passes.

    `accelerator.save_state` and `trainer.save_model` work from one rank under plain DDP, but a
    change of config is enough to make them hang. They are marked `if-sharded`, and pass if the
    code itself tests for DeepSpeed or FSDP.
    """
    for call in partial_calls(script):
        if call.collective.kind.saves:
            if_sharded = call.collective.kind.if_sharded and not script.mentions(SHARDS)
            subject = "Under DeepSpeed or FSDP it" if if_sharded else "It"
            yield Problem(
                script.location(call.site),
                f"{_describe(call)} {subject} holds collectives, and waits for the others until"
                " the timeout.",
                "Call it on every rank. The library decides which ranks write.",
                if_sharded,
            )


def _describe(partial: PartialCall) -> str:
    what, helper = (quote(ast.unparse(getattr(n, "func", n))) for n in (partial.call, partial.site))
    if partial.site is not partial.call:
        what += f", inside {helper},"
    return f"{what} is reached by only some ranks, {partial.why}."
