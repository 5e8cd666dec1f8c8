"""PyTorch's side of oracle.rs: trains the same model with DDP over Gloo. Usage: torchrun ... oracle.py FOLDER"""

import contextlib
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.nn.functional import all_reduce
from torch.nn.parallel import DistributedDataParallel

MAX_NORM = 0.7


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Linear(6, 10, bias=False)
        self.norm = nn.BatchNorm1d(10)
        self.middle = nn.Linear(10, 9)
        self.last = nn.Linear(9, 3)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.last(self.middle(self.synchronised_norm(self.first(x)).tanh()).tanh())

    def synchronised_norm(self, x: torch.Tensor) -> torch.Tensor:
        """nn.SyncBatchNorm runs only on GPUs, so this applies nn.BatchNorm1d to all ranks' rows, differentiably."""
        rank, ranks = dist.get_rank(), dist.get_world_size()
        rows = all_reduce(torch.cat([x if other == rank else torch.zeros_like(x) for other in range(ranks)]))
        return self.norm(rows).chunk(ranks)[rank]


def train(folder: Path, name: str) -> dict[str, torch.Tensor]:
    model = Model()
    model.load_state_dict(load_file(folder / "weights.safetensors") | {"norm.num_batches_tracked": torch.tensor(0)})
    ddp = DistributedDataParallel(model)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9) if name == "sgd" else torch.optim.AdamW(groups, lr=0.02)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)

    batches, rank = load_file(folder / "batches.safetensors"), dist.get_rank()
    losses, norms = [], []
    for inputs, classes in zip(batches["inputs"], batches["classes"], strict=True):
        optimizer.zero_grad()
        total = torch.zeros(())
        for micro_batch in range(len(inputs)):
            with ddp.no_sync() if micro_batch < len(inputs) - 1 else contextlib.nullcontext():
                logits = ddp(inputs[micro_batch, rank])
                loss = nn.functional.cross_entropy(logits, classes[micro_batch, rank]) / len(inputs)
                loss.backward()
            total += loss.detach()
        dist.all_reduce(total)
        losses.append(total / dist.get_world_size())
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM))
        optimizer.step()
        schedule.step()

    results = model.state_dict() | {"losses": torch.stack(losses), "norms": torch.stack(norms)}
    return {f"{name}.{key}": value for key, value in results.items() if key != "norm.num_batches_tracked"}


def main() -> None:
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo")
    results = train(folder, "sgd") | train(folder, "adamw")
    if dist.get_rank() == 0:
        save_file(results, folder / "pytorch.safetensors", metadata={"torch": torch.__version__})
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
