"""A failure is an exception that names its rank."""

import os
import signal
import sys
import threading
import time
import unittest
from datetime import timedelta

import torch
import torch.distributed as dist
from ranks import KILLED, on_ranks, same
from torch.distributed import _functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Failures(unittest.TestCase):
    @on_ranks()
    def test_a_mismatch_shows_both_sides(self, rank):
        ways = [
            lambda data, group: dist.all_reduce(data, group=group),
            lambda data, group: dist.all_reduce(data, group=group, async_op=True).wait(),
            lambda data, group: dist.all_reduce(data, group=group, async_op=True).get_future().wait(),
            lambda data, group: functional.all_reduce(data, "sum", group) + 1,
        ]
        for way in ways:
            with self.assertRaisesRegex(RuntimeError, "(?s)(?=.*allreduce of 5 f32)(?=.*allreduce of 6 f32)"):
                way(torch.ones(5 + rank), dist.new_group())

    @on_ranks()
    def test_a_call_that_one_rank_refuses_is_not_paired_with_its_next(self, rank):
        self.assertRaisesRegex(ValueError, "on the CPU, not on meta", dist.all_reduce, torch.ones(1, device="meta"))
        dist.barrier()
        if rank == 0:
            self.assertRaises(ValueError, dist.all_reduce, torch.ones(1, device="meta"))
        self.assertRaisesRegex(dist.DistBackendError, "disagree", dist.all_reduce, torch.ones(1))

    @on_ranks()
    def test_a_mismatch_under_ddp(self, rank):
        model = DistributedDataParallel(torch.nn.Linear(3, 3))
        with self.assertRaisesRegex(RuntimeError, "allreduce of 12 f32"):
            dist.barrier() if rank else model(torch.ones(3)).sum().backward()

    @on_ranks(3, exits=[0, 0, KILLED])
    def test_a_dead_rank_under_ddp(self, rank):
        model = DistributedDataParallel(torch.nn.Linear(3, 3))
        for step in range(4):
            loss = model(torch.ones(3)).sum()
            if step < 3:
                loss.backward()
        if rank == 2:
            time.sleep(0.5)
            die()
        self.assertRaisesRegex(RuntimeError, "rank 2", loss.backward)
        with self.assertRaises(dist.DistBackendError) as caught:
            dist.barrier()
        self.assertEqual(caught.exception.rank, 2)

    @on_ranks(3)
    def test_timeouts_name_the_late_rank(self, rank):
        group, other = dist.new_group(timeout=timedelta(seconds=1)), dist.new_group()
        if rank != 1:
            self.assertRaisesRegex(RuntimeError, "rank 1", dist.all_reduce, torch.ones(1), group=group)
            self.assertRaisesRegex(RuntimeError, "rank 1", dist.monitored_barrier, other, timedelta(seconds=1))
        dist.barrier()

    @on_ranks()
    def test_ctrl_c_ends_a_wait(self, rank):
        group = dist.new_group()
        for wait in [lambda: dist.barrier(group), lambda: dist.recv(torch.ones(1), 1)]:
            if rank == 0:
                threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
                self.assertRaises(KeyboardInterrupt, wait)
        dist.all_reduce(data := torch.ones(1))
        same(data, [2])

    @on_ranks()
    def test_forked_loaders_are_harmless(self, rank):
        for batch in torch.utils.data.DataLoader(torch.arange(8.0), batch_size=4, num_workers=2):
            dist.all_reduce(batch, async_op=True).wait()
        same(batch, [8, 10, 12, 14])
        if (child := os.fork()) == 0:
            try:
                dist.barrier()
            finally:
                os._exit("forked" not in str(sys.exc_info()[1]))
        self.assertEqual(os.waitpid(child, 0)[1], 0)
        dist.barrier()
