"""Fine-tunes a Llama model with PyTorch's tensor parallelism or its 1F1B pipeline. Run under torchrun.

Arguments: the model's folder, the rows of input_ids, the batch, the steps, and tensor or pipeline.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from timed_steps import read_rows, time_steps
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
from transformers import AutoModelForCausalLM

folder, data, batch, steps, mode = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), sys.argv[5]
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
rows = read_rows(data)
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_cache=False).train()
config = model.config
Backward = Callable[[torch.Tensor], torch.Tensor]


def cross_entropy(logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    labels = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100)
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def by_tensor() -> Backward:
    # PyTorch cuts a projection evenly, so where that would cut a head, each rank attends with all of them.
    whole = {} if config.num_key_value_heads % ranks == 0 else {"output_layouts": Replicate()}
    plan = {f"model.layers.*.self_attn.{name}_proj": ColwiseParallel(**whole) for name in "qkv"}
    plan["model.layers.*.self_attn.o_proj"] = RowwiseParallel(input_layouts=Replicate() if whole else None)
    plan |= {f"model.layers.*.mlp.{name}_proj": ColwiseParallel() for name in ["gate", "up"]}
    plan["model.layers.*.mlp.down_proj"] = RowwiseParallel()
    plan["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
    plan["lm_head"] = ColwiseParallel(use_local_output=False)
    parallelize_module(model, dist.init_device_mesh("cpu", (ranks,)), plan)
    if config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight

    def backward(ids: torch.Tensor) -> torch.Tensor:
        with loss_parallel():
            loss = cross_entropy(model(ids).logits, ids)
            loss.backward()
        return loss.detach().full_tensor() / ranks

    return backward


class Stage(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body, self.head = model.model, model.lm_head if rank == ranks - 1 else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.body(**{"inputs_embeds" if rank else "input_ids": x}).last_hidden_state
        return self.head(x) if self.head else x


def by_pipeline() -> Backward:
    layers = model.model.layers
    # The output layer counts as the blocks that have as many weights.
    share = (len(layers) + model.lm_head.weight.numel() / sum(p.numel() for p in layers[0].parameters())) / ranks
    model.model.layers = layers[round(rank * share) : round((rank + 1) * share)]
    tied = model.lm_head.weight if config.tie_word_embeddings else None
    if rank > 0:
        model.model.embed_tokens = None
    if rank < ranks - 1:
        model.model.norm, model.lm_head = torch.nn.Identity(), None
    stage = PipelineStage(Stage(), rank, ranks, torch.device("cpu"))
    schedule = Schedule1F1B(stage, min(batch, 4 * ranks), loss_fn=cross_entropy)
    ends = dist.new_group([0, ranks - 1])

    def backward(ids: torch.Tensor) -> torch.Tensor:
        losses: list[torch.Tensor] = []
        schedule.step(*[ids] * (rank == 0), target=ids, losses=losses, return_outputs=False)
        if tied is not None and rank in (0, ranks - 1):
            dist.all_reduce(tied.grad, group=ends)
        return torch.stack(losses).mean().detach() if losses else torch.zeros(())

    return backward


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


backward = by_tensor() if mode == "tensor" else by_pipeline()
split = [p for p in model.parameters() if isinstance(p, DTensor)]
plain = [p for p in model.parameters() if not isinstance(p, DTensor)]
optimizer = torch.optim.AdamW([{"params": p} for p in [split, plain] if p], lr=1e-5, weight_decay=0.0, fused=True)
# The norm counts each weight on one rank only.
if mode == "tensor":
    counted = split + plain * (rank == 0)
else:
    counted = [p for p in plain if rank == 0 or not config.tie_word_embeddings or p.shape[0] != config.vocab_size]


def step(index: int) -> torch.Tensor:
    loss = backward(rows[index * batch : (index + 1) * batch])
    square = torch.nn.utils.get_total_norm([local(p.grad) for p in counted]) ** 2
    dist.all_reduce(square)
    torch._foreach_mul_([local(p.grad) for p in model.parameters()], (1 / (square.sqrt() + 1e-6)).clamp(max=1))
    optimizer.step()
    optimizer.zero_grad()
    return loss


time_steps(step, steps, batch * (rows.shape[1] - 1))
