"""Fine-tunes a model with transformers, as finetune.py has dist-llama do. Run under torchrun.

Arguments: the model's folder, the rows of input_ids, the batch, the steps, and ddp, full-shard or lora.
"""

import json
import os
import re
import sys
import time
from pathlib import Path

import peft
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

folder, data, batch, steps, mode = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), sys.argv[5]
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
rows = torch.tensor([json.loads(line)["input_ids"] for line in data.read_text().splitlines()])

model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_cache=False).train()
if mode == "lora":
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
if mode == "full-shard":
    mesh = dist.init_device_mesh("cpu", (ranks,))
    for part in [*model.model.layers, model]:
        fully_shard(part, mesh=mesh)
else:
    model = DistributedDataParallel(model, gradient_as_bucket_view=True)
trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
optimizer = torch.optim.AdamW(trained, lr=1e-5, weight_decay=0.0, fused=True)

losses, ends = [], []
for step in range(steps):
    own = rows[step * batch : (step + 1) * batch].chunk(ranks)[rank]
    loss = model(own, labels=own).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    mean = loss.detach() / ranks
    dist.all_reduce(mean)
    losses.append(mean.item())
    ends.append(time.perf_counter())

peak = torch.tensor(int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10)
dist.all_reduce(peak, dist.ReduceOp.MAX)
if rank == 0:
    speed = (steps - 1) * batch * (rows.shape[1] - 1) / (ends[-1] - ends[0])
    results = {"first_loss": losses[0], "loss": losses[-1], "tokens_per_second": speed, "peak_rss_bytes": peak.item()}
    print(json.dumps(results), flush=True)
dist.barrier()
# PyTorch can abort while Python shuts down, which would fail the whole benchmark.
os._exit(0)
