"""Runs a function on forked ranks."""

import multiprocessing
import os
import sys
import tempfile
from datetime import timedelta

import dist_torch  # noqa: F401
import torch
import torch.distributed as dist

KILLED = -9


def run(work, size=2, timeout=60, backend="dist", exits=None):
    def rank_main(rank, store):
        torch.set_num_threads(1)
        limit = timedelta(seconds=timeout)
        dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=size, timeout=limit)
        work(rank)

    with tempfile.TemporaryDirectory() as folder:
        os.environ["TEST_FOLDER"] = folder
        sys.stdout.flush()
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=rank_main, args=(rank, f"{folder}/store")) for rank in range(size)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(120)
            process.kill()
    assert [process.exitcode for process in ranks] == (exits or [0] * size)


def on_ranks(size=2, **settings):
    """Makes a test of a method that takes its rank."""
    return lambda method: lambda self: run(lambda rank: method(self, rank), size, **settings)


def same(actual, expected):
    torch.testing.assert_close(actual, torch.as_tensor(expected).to(actual.dtype), rtol=0, atol=0)
