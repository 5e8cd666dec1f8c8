"""Fine-tunes a model with transformers, as finetune.py has dist-llama do. Run under torchrun.

Arguments: the model's folder, the rows of input_ids, the batch, the steps, and ddp, full-shard or lora.
"""

import sys
from pathlib import Path

import peft
import torch
import torch.distributed as dist
from timed_steps import read_rows, time_steps
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

folder, data, batch, steps, mode = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), sys.argv[5]
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
rows = read_rows(data)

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


def step(index: int) -> torch.Tensor:
    own = rows[index * batch : (index + 1) * batch].chunk(ranks)[rank]
    loss = model(own, labels=own).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach() / ranks


time_steps(step, steps, batch * (rows.shape[1] - 1))
