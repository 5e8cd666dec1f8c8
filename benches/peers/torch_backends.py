"""Times the backend "dist" beside Gloo in one job, from Python. Run under torchrun."""

import statistics
import time
from collections.abc import Callable

import dist_torch  # noqa: F401
import torch
import torch.distributed as dist
from ddp_bench import SHAPES, added_by_ddp
from gloo_bench import microseconds
from torch.distributed.fsdp import fully_shard

SIZES = [64, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20]


def allreduce(size: int) -> Callable[[dist.ProcessGroup], float]:
    data = torch.zeros(size // 4)
    return lambda group: microseconds(lambda: dist.all_reduce(data, group=group))


def fsdp_step(group: dist.ProcessGroup) -> float:
    """The blocks of DistilGPT-2, on 128 tokens a rank."""
    width = SHAPES[0][1]
    blocks = [torch.nn.TransformerEncoderLayer(width, 12, 4 * width, 0.0, batch_first=True) for _ in range(6)]
    model, mesh = torch.nn.Sequential(*blocks), dist.DeviceMesh.from_group(group, "cpu")
    for part in [*blocks, model]:
        fully_shard(part, mesh=mesh)
    optimizer, inputs, times = torch.optim.AdamW(model.parameters(), fused=True), torch.randn(1, 128, width), []
    for _ in range(6):
        start = time.perf_counter()
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1e6


dist.init_process_group("gloo")
groups = [dist.new_group(backend=backend) for backend in ["dist", "gloo"]]
works = {f"allreduce of {size:,} B": allreduce(size) for size in SIZES}
works |= {"what DDP adds to a step": added_by_ddp, "a step of FSDP2": fsdp_step}
lines = ["| Work | dist, µs | Gloo, µs | Ratio |\n|---|--:|--:|--:|"]
for name, work in works.items():
    ours, gloo = map(work, groups)
    lines.append(f"| {name} | {ours:,.1f} | {gloo:,.0f} | {gloo / ours:.2f} |")
if dist.get_rank() == 0:
    print("\n".join(lines), flush=True)
dist.destroy_process_group()
