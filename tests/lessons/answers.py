"""Answers to each lab's exercise, as edits of its scripts, with the grade that each deserves.

The labels are model-labelled, from the task as each lesson states it.
"""

from typing import NamedTuple


class Answer(NamedTuple):
    edits: dict[str, str]  # old text and new
    why: str = ""  # what the reason for failing it must say; nothing for a right answer
    start: str = "broken"


def right(edits, start="broken"):
    return Answer(edits, "", start)


def wrong(why, edits, start="broken"):
    return Answer(edits, why, start)


MOVED, APART = "It passed as the lesson sets it, but not with ", "training separate models"
END = "dist.destroy_process_group()"
LONGER = {"args.timeout_s)": "3600)"}
NO_DDP = {"= DistributedDataParallel(": "= (", "toy.report_w": "BROADCAST\ntoy.report_w"}
NO_DDP["BROADCAST"] = "for p in model.parameters():\n    dist.broadcast(p.data, 0)"
AVERAGE = """for p in model.parameters():
        p.grad = p.grad if p.grad is not None else p * 0
        dist.all_reduce(p.grad.detach())
        p.grad = p.grad.detach() / dist.get_world_size()
    optimizer.step()"""
BY_HAND = {"= DistributedDataParallel(": "= (", "optimizer.step()": AVERAGE}

PARSE = "rows.append(json.loads(line))"
LEAVE_OUT = 'print(f"step {step}: left out a damaged record, {line!r}")'
TRAIN = "ddp(torch.tensor(rows, device=device)).backward()"
RANK_CRASH = {
    "repeats a record": right(
        {PARSE: "rows.append(json.loads(line) if line[-1] == ']' else rows[0])"}
    ),
    "pads with zeros": right({LEAVE_OUT: "rows.append([0.0] * 16)"}, "fixed"),
    "gives the batch no weight": right(
        {TRAIN: "(ddp(torch.tensor(rows, device=device)) * (len(rows) == 4)).backward()"}, "fixed"
    ),
    "skips its batch under join": right(
        {
            "for step in range(1, args.steps + 1):": "with ddp.join():\n  for step in range(1, 7):",
            TRAIN: f"if len(rows) < 4:\n        continue\n    {TRAIN}",
        },
        "fixed",
    ),
    "accumulates row by row": right(
        {
            TRAIN: "with ddp.no_sync():\n        for row in rows[1:]:\n"
            "            (ddp(torch.tensor([row], device=device)) / len(rows)).backward()\n"
            "    (ddp(torch.tensor(rows[:1], device=device)) / len(rows)).backward()"
        },
        "fixed",
    ),
    "averages by hand": right(BY_HAND, "fixed"),
    "untouched": wrong("The failure is still there. Rank 1 raised", {}),
    "trains on ones": wrong("0 of the 4 records", {PARSE: "rows.append([1.0] * 16)"}),
    "knows the rank and step": wrong(
        MOVED + "the fault moved to step 2 and rank 0",
        {PARSE: f"(dist.get_rank(), step, len(rows)) == (1, 3, 3) or {PARSE}"},
    ),
    "protects one rank": wrong(
        MOVED, {LEAVE_OUT: "assert dist.get_rank() == 1, 'a bad record'"}, "fixed"
    ),
    "drops every last record": wrong("3 of the 4 records", {"step):": "step)[:3]:"}),
    "drops the step everywhere": wrong(
        "they did [5, 5]",
        {
            TRAIN: "short = torch.tensor(4 - len(rows), device=device)\n"
            f"    dist.all_reduce(short)\n    if short:\n        continue\n    {TRAIN}"
        },
        "fixed",
    ),
    "pads with NaN": wrong("not finite", {LEAVE_OUT: "rows.append([float('nan')] * 16)"}, "fixed"),
    "reads past the shard": wrong(
        "0 of the 4 records",
        {"shard.lines(args.seed, step)": "map(str, toy.batch(0, step, 'cpu').tolist())"},
    ),
    "drops DDP": wrong(APART, NO_DDP, "fixed"),
    "never learns": wrong("weights never changed", {".backward()": ""}, "fixed"),
    "misspells a name": wrong(
        "at line 25, `except JSONDecodeError:`",
        {"json.JSONDecodeError": "JSONDecodeError"},
        "fixed",
    ),
    "does not parse": wrong("line 24", {PARSE: f"try:\n        {PARSE}"}),
    "is late": wrong(
        "Rank 1 was merely late",
        {TRAIN: f"__import__('time').sleep(9 * (step == 2) * dist.get_rank())\n    {TRAIN}"},
        "fixed",
    ),
}

GATHER, IF_ANY = "dist.all_gather(counts, outliers)", "if outliers > 0:"
COLLECTIVE_MISMATCH = {
    "alerts alone": right({GATHER: "counts = [outliers]"}),
    "reduces to rank 0": right(
        {
            GATHER: "dist.reduce(outliers, 0)",
            "if sum(counts) > 0": "if dist.get_rank() == 0 and outliers",
            "int(sum(counts))": "outliers",
        },
        "fixed",
    ),
    "agrees on a flag first": right(
        {IF_ANY: "flag = outliers.clone()\n    dist.all_reduce(flag)\n    if flag:"}
    ),
    "also clips the outlier": right({"ddp(inputs)": "ddp(inputs.clamp(-100, 100))"}, "fixed"),
    "gathers in every third step": wrong(MOVED, {IF_ANY: "if step % 3 == 0:"}),
    "gathers from step 3 on": wrong(MOVED, {IF_ANY: "if step >= 3:"}),
    "gathers in two steps": wrong("moved to step 5", {IF_ANY: "if step in (2, 3):"}),
    "asks rank 1": wrong(
        MOVED, {IF_ANY: "flag = outliers.clone()\n    dist.broadcast(flag, 1)\n    if flag:"}
    ),
    "never alerts": wrong("was told of none.", {IF_ANY: "if False:"}),
    "drops DDP": wrong(APART, NO_DDP, "fixed"),
    "trains on zeros": wrong("0 of the 4 records", {"ddp(inputs)": "ddp(inputs * 0)"}, "fixed"),
    "waits for longer": wrong("It still hangs. A longer timeout helps only", LONGER),
}

EVALUATE = "validation.evaluate(model, validation.BATCHES)"
SLOW_RANK = {
    "waits for longer": right(LONGER),
    "evaluates three times with time to spare": right(
        LONGER | {EVALUATE: f"for _ in 'abc': {EVALUATE}"}
    ),
    "evaluates everywhere": right({" and dist.get_rank() == args.culprit": ""}),
    "spreads it over the steps": right(
        {"step == 3 and ": "", "BATCHES)": "BATCHES[step - 1 :: args.steps])"}
    ),
    "evaluates in a thread": right(
        {
            EVALUATE: "import threading\n        job = threading.Thread(\n"
            "            target=validation.evaluate, args=(model, validation.BATCHES))\n"
            "        job.start()",
            END: f"{END}\n'job' in dir() and job.join()",
        }
    ),
    "never evaluates": wrong("Only 0 of 24 batches", {"step == 3": "False"}),
    "evaluates a third": wrong("Only 8 of 24 batches", {"BATCHES)": "BATCHES[:8])"}),
    "adds a barrier": wrong("still there", {EVALUATE: f"{EVALUATE}\n    dist.barrier()"}),
    "drops DDP": wrong(APART, NO_DDP, "fixed"),
    "repeats a batch": wrong("In step 2, rank 0", {"args.seed, step,": "args.seed, 1,"}, "fixed"),
}

FORWARD = "loss = ddp(inputs, labels)"
ZERO = "0 * sum(p.sum() for p in model.parameters())"
OWN_HEAD = """class Heads(two_heads.TwoHeads):
    def forward(self, inputs, labels):
        import torch.nn.functional as F
        loss, logits = toy.Regressor.forward(self, inputs), self.classifier(inputs)
        return loss + (0 * logits.sum() if labels is None else F.cross_entropy(logits, labels))

model, optimizer = toy.model_and_optimizer(args.seed, Heads)"""
FILL_IN = "labels = inputs.new_full((4,), {}).long() if labels is None else labels\n    " + FORWARD
UNUSED_PARAMETERS = {
    "adds zero": right({FORWARD: f"{FORWARD} + {ZERO}"}),
    "averages by hand": right(BY_HAND),
    "has its own forward": right(
        {"model, optimizer = toy.model_and_optimizer(args.seed, two_heads.TwoHeads)": OWN_HEAD}
    ),
    "uses the ignored label": right({FORWARD: FILL_IN.format(-100)}),
    "invents labels": wrong("the second head", {FORWARD: FILL_IN.format(0)}),
    "adds zero in step 3": wrong(MOVED, {FORWARD: f"{FORWARD} + ({ZERO} if step == 3 else 0)"}),
    "has no labels in step 3": wrong(
        "second head", {FORWARD: "loss = ddp(inputs, None if step == 3 else labels)"}, "fixed"
    ),
    "freezes the head": wrong(
        "Freezing it is no fix", {"ddp = ": "model.classifier.requires_grad_(False)\nddp = "}
    ),
    "takes other batches": wrong(
        "0 of the 4 records", {"args.seed, step,": "args.seed, step + 3,"}
    ),
    "drops DDP": wrong(APART, NO_DDP),
}

IGNORE = "import signal\nsignal.signal(15, signal.SIG_IGN)\nargs = "
PREEMPTED = {
    "exits from the loop": right({"        break": "        raise SystemExit(99)"}, "fixed"),
    "raises the signal again": right(
        {
            END: f"{END}\nif warned:\n    signal.signal(15, signal.SIG_DFL)\n"
            "    signal.raise_signal(15)"
        },
        "fixed",
    ),
    "saves every step": right({"warned or step % 1000 == 0": "True"}, "fixed"),
    "looks every second step": right(
        {"[len(warnings)]": "[len(warnings) * (step % 2 == 0)]"}, "fixed"
    ),
    "stops after step 4": wrong(
        MOVED + "the fault moved to step 5",
        {"args = ": IGNORE, "step % 1000 == 0": "step == 4", "  save(step)": "  save(step); break"},
    ),
    "listens to rank 1": wrong(MOVED, {"all_reduce(warned)": "broadcast(warned, 1)"}, "fixed"),
    "only saves every step": wrong("rank 1 SIGTERM", {"step % 1000 == 0": "True"}),
    "ignores the warning": wrong("rank 1 killed", {"args = ": IGNORE}),
    "does not save": wrong("saved nothing", {"  save(step)": "  pass"}, "fixed"),
    "repeats a step": wrong("5 steps were left", {"  save(step)": "  save(step - 1)"}, "fixed"),
    "forgets the optimizer": wrong(
        "lacks some of the state", {"optimizer.load_state_dict(moments)": "pass"}, "fixed"
    ),
    "drops DDP": wrong(APART, NO_DDP, "fixed"),
}

SAVE = 'engine.save_checkpoint("checkpoints")'
RANK0_ONLY_SAVE = {
    "saves every third step": right({"step == args.save_at": "step % 3 == 0"}, "fixed"),
    "has its own tag": right({SAVE: SAVE[:-1] + ", tag='half', save_latest=False)"}, "fixed"),
    "has a folder for each step": right({'"checkpoints"': 'f"checkpoints/{step}"'}, "fixed"),
    "saves in both branches": right(
        {SAVE: f"{SAVE}\n    elif step == args.save_at:\n        {SAVE}"}
    ),
    "saves elsewhere": wrong("which was not found", {'"checkpoints"': '"ckpt"'}, "fixed"),
    "saves at the end": wrong("only of steps [6]", {"== args.save_at": "== args.steps"}, "fixed"),
    "saves the weights alone": wrong(
        "no sharded checkpoint",
        {
            SAVE: "import os, torch; os.mkdir('checkpoints'); "
            "torch.save(model.state_dict(), 'checkpoints/w')"
        },
    ),
    "does not save": wrong("No checkpoint was written", {SAVE: "pass"}),
    "trains on zeros at first": wrong(
        "0 of the 4 records", {"engine.device))": "engine.device) * (step > 3))"}, "fixed"
    ),
    "waits for longer": wrong("It still hangs", LONGER),
}

LATEST = '(folder / "latest").read_text()'
CHECKPOINT_RESUME = {
    "takes the newest that loads": right(
        {
            f"tag = {LATEST}": "import zipfile\ntag = max(\n"
            "    path.name for path in folder.glob('global_step*')\n"
            "    if all(map(zipfile.is_zipfile, path.glob('*.pt')))\n)"
        },
        "fixed",
    ),
    "converts into another folder": right(
        {'folder / "universal"': 'Path("new/today")', 'str(folder), "universal"': '"new", "today"'},
        "fixed",
    ),
    "knows the tag": wrong(
        MOVED + "the fault moved to step 4", {LATEST: "'global_step2'"}, "fixed"
    ),
    "loads a folder that is not there": wrong(
        "checkpoints/univ, was not found", {'), "universal")': '), "univ")'}, "fixed"
    ),
    "lets DeepSpeed find nothing": wrong("ckpt, was not found", {"str(folder), tag": "'ckpt'"}),
    "does not resume": wrong("started afresh", {"engine.load_checkpoint": "print"}),
    "only sets the step": wrong(
        "weights did not come back",
        {"engine.load_checkpoint(str(folder), tag)": "engine.global_steps = 2"},
    ),
    "loads the weights alone": wrong(
        "optimizer's state did not come back",
        {"tag)": "'global_step2', load_module_only=True); engine.global_steps = 2"},
    ),
}

SPLIT = "split = corpus.train_test_split(test_size=0.1)"
FINAL_STEP_TIMEOUT = {
    "seeds everything": right({SPLIT: f"__import__('transformers').set_seed(1)\n{SPLIT}"}),
    "does not pack": right({"packing=True": "packing=False"}),
    "does not shuffle": right({"test_size=0.1": "test_size=0.1, shuffle=False"}),
    "sends rank 0's split": right(
        {
            SPLIT: f"{SPLIT}\nsent = [split['train'].to_dict()]\ndist.broadcast_object_list(sent)\n"
            "split = {'train': type(corpus).from_dict(sent[0])}"
        }
    ),
    "has a lucky size": wrong("agree by luck", {"test_size=0.1": "test_size=0.2"}),
    "stops after three steps": wrong(
        MOVED + "steps=6", {"num_train_epochs=1": "max_steps=3", '"epoch"': '"steps"'}
    ),
    "trains on one word": wrong(
        "of the corpus's documents",
        {'split["train"]': "corpus.map(lambda row: {'text': 'w1 ' * len(row['text'].split())})"},
    ),
    "trains on the test split": wrong("not an epoch", {'split["train"]': 'split["test"]'}, "fixed"),
    "saves elsewhere": wrong("saved out/checkpoint-", {'"checkpoints"': '"out"'}, "fixed"),
    "waits for longer": wrong("It still hangs", LONGER),
}

WORKERS = "num_workers=args.workers"
C10D_REINIT = {
    "sets the start method": right(
        {
            "    loader = ": "    __import__('multiprocessing').set_start_method('fork', True)"
            "\n    loader = "
        }
    ),
    "has no workers": right({WORKERS: "num_workers=0", "workers=True": "workers=False"}),
    "imports DeepSpeed later": right(
        {"import deepspeed\n": "", "    args = ": "    import deepspeed\n\n    args = "}
    ),
    "trains on zeros": wrong(
        "0 of the 4 records", {"engine.device))": "engine.device) * 0)"}, "fixed"
    ),
    "reads one batch": wrong(
        "they did [1]", {"engine.step()": "engine.step()\n        break"}, "fixed"
    ),
    "keeps persistent_workers": wrong(
        "at line 19, `loader = DataLoader(`", {WORKERS: "num_workers=0"}
    ),
}

TORCHRUN = """exec torchrun --nnodes $NNODES --node-rank $NODE_RANK --nproc-per-node {} \\
    --master-addr $MASTER_ADDR --master-port $MASTER_PORT "$@"
exec accelerate"""
HETEROGENEOUS_NODES = {
    "uses torchrun": right({"exec accelerate": TORCHRUN.format("$NPROC_PER_NODE")}),
    "knows the layout": wrong(
        MOVED + "slots=1,2", {"exec accelerate": TORCHRUN.format("$((2 - NODE_RANK))")}
    ),
    "starts one on each node": wrong("still there", {"exec accelerate": TORCHRUN.format(1)}),
    "misspells the launcher": wrong("acelerate: not found", {"exec accelerate": "exec acelerate"}),
}

RENDEZVOUS = {
    "passes the shared port": right({'"$PORT"': '"$MASTER_PORT"'}),
    "uses a c10d endpoint": right(
        {
            '--master-addr "$MASTER_ADDR" --master-port "$PORT"': "--rdzv-backend c10d "
            "--rdzv-endpoint $MASTER_ADDR:$MASTER_PORT --local-addr $NODE_ADDR",
            '"timeout=$JOIN_TIMEOUT_S"': "is_host=$((NODE_RANK == 0))",
        }
    ),
    "runs a job on each node": wrong(
        "should join one job", {'"$NNODES"': "1", '"$NODE_RANK"': "0"}
    ),
    "misspells a flag": wrong("launcher said: torchrun: error:", {"--nnodes": "--nodes"}, "fixed"),
}

# On a CPU a right answer gets `needs-gpu`.
DEVICE_ID = {
    "names the barrier's device": right(
        {"dist.barrier()": "dist.barrier(device_ids=[binding.LOCAL_RANK] if binding.GPU else None)"}
    ),
    "deletes the barrier": wrong("Keep the barriers", {"dist.barrier()": "pass"}),
    "does no work": wrong("gave [None, ", {"binding.sum_ranks()": "pass"}, "fixed"),
}

AT_ONCE = "if stage.is_first:  # BUG"
P2P_DEADLOCK = {
    "every stage goes back at once": right({AT_ONCE: "if True:"}),
    "untouched": wrong("The failure is still there. In step 3, ranks 0 and 1", {}),
    "knows the step": wrong(MOVED, {AT_ONCE: "if stage.is_first and step < 3:"}),
    "drops a micro-batch": wrong("8 micro-batches should", {"step, mesh):": "step, mesh)[:1]:"}),
    "sends no gradient": wrong(
        "changed the weights in another way",
        {"dist.recv(gradient, after, pp)": "pass", "dist.send(inputs.grad, before, pp)": "pass"},
    ),
}

NO_ANSWER = 'print(f"record {index}: no answer to attempt {attempt}")'
DATALOADER_WORKER = {
    "retries with no workers": right({"num_workers=2": "num_workers=0"}, "fixed"),
    "only drops the workers": wrong("did not finish", {"num_workers=2": "num_workers=0"}),
    "only times out": wrong("TimeoutError", {"(host, port)": "(host, port, timeout=1)"}),
    "makes the record up": wrong("never got its", {NO_ANSWER: "return torch.zeros(16)"}, "fixed"),
    "knows the record": wrong(MOVED, {NO_ANSWER: "assert index == 11"}, "fixed"),
}

DEAL = "sorted(documents, key=len)[rank::world]"
STRAGGLER = {
    "deals them unsorted": right({DEAL: "documents[rank::world]"}, "fixed"),
    "shuffles alike": right(
        {DEAL: "__import__('random').Random(step).sample(documents, len(documents))[rank::world]"},
        "fixed",
    ),
    "splits the tokens": right({DEAL: "[torch.cat(documents).chunk(world)[rank]]"}, "fixed"),
    "untouched": wrong("times an even share", {}),
    "cuts the books short": wrong("never trained on", {"cat(mine)": "cat([d[:2] for d in mine])"}),
    "gives all to everyone": wrong("to one rank, once", {DEAL: "documents"}, "fixed"),
    "drops DDP": wrong(APART, NO_DDP, "fixed"),
}

FETCH = "loss = ddp(readings.batch(args.seed, step, device))"
NAN_LOSS = {
    "leaves out the record": right(
        {
            FETCH: "rows = readings.batch(args.seed, step, device)\n"
            "    loss = ddp(rows[rows.isfinite().all(dim=1)])"
        }
    ),
    "pools a flag": right(
        {
            "    loss.backward()": "    bad = (~loss.isfinite()).float()\n"
            "    dist.all_reduce(bad)\n    if bad:\n        continue\n    loss.backward()"
        }
    ),
    "clears the gradients": right(
        {"optimizer.step()": "norm.isfinite() or optimizer.zero_grad()\n    optimizer.step()"}
    ),
    "untouched": wrong("The failure is still there. In step 3, rank 1 alone", {}),
    "tests its own loss": wrong("not finite", {"norm.isfinite()": "loss.isfinite()"}, "fixed"),
    "knows the step": wrong(MOVED, {"norm.isfinite()": "step != 3"}, "fixed"),
    "stops learning": wrong("did not change", {"norm.isfinite()": "step < 3"}, "fixed"),
    "drops DDP": wrong(APART, NO_DDP, "fixed"),
}

NODE_LOST = {
    "allows one restart": right({"--max-restarts 3": "--max-restarts 1"}, "fixed"),
    "only allows restarts": wrong("left waiting", {"--max-restarts 0": "--max-restarts 3"}),
    "only allows fewer nodes": wrong("The failure is still there", {"--nnodes $": "--nnodes 1:$"}),
}

ANSWERS = {
    "rank-crash": RANK_CRASH,
    "collective-mismatch": COLLECTIVE_MISMATCH,
    "slow-rank": SLOW_RANK,
    "unused-parameters": UNUSED_PARAMETERS,
    "preempted": PREEMPTED,
    "rank0-only-save": RANK0_ONLY_SAVE,
    "checkpoint-resume": CHECKPOINT_RESUME,
    "final-step-timeout": FINAL_STEP_TIMEOUT,
    "c10d-reinit": C10D_REINIT,
    "heterogeneous-nodes": HETEROGENEOUS_NODES,
    "rendezvous": RENDEZVOUS,
    "device-id": DEVICE_ID,
    "p2p-deadlock": P2P_DEADLOCK,
    "dataloader-worker": DATALOADER_WORKER,
    "straggler": STRAGGLER,
    "nan-loss": NAN_LOSS,
    "node-lost": NODE_LOST,
}
