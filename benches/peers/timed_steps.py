"""What PyTorch's sides of the fine-tuning benchmark share: the rows, the clock and the report."""

import json
import os
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist


def read_rows(data: Path) -> torch.Tensor:
    return torch.tensor([json.loads(line)["input_ids"] for line in data.read_text().splitlines()])


def time_steps(step: Callable[[int], torch.Tensor], steps: int, tokens: int) -> None:
    """`step` gives this rank's term of the loss. Ends the process."""
    losses, ends = [], []
    for index in range(steps):
        loss = step(index)
        dist.all_reduce(loss)
        losses.append(loss.item())
        ends.append(time.perf_counter())

    peak = torch.tensor(int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        results = {"first_loss": losses[0], "loss": losses[-1], "peak_rss_bytes": peak.item()}
        print(json.dumps(results | {"tokens_per_second": (steps - 1) * tokens / (ends[-1] - ends[0])}), flush=True)
    dist.barrier()
    # PyTorch can abort while Python shuts down, which would fail the whole benchmark.
    os._exit(0)
