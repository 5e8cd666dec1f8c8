"""Each call gives what one process computes."""

import functools
import unittest
from datetime import timedelta

import torch
import torch.distributed as dist
from ranks import on_ranks, same
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
ALL = [*INTEGERS, *FLOATS, torch.bool, torch.complex64, torch.complex128]
FOLDS = {"SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}
BITS = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}


def values(rank, dtype, *shape):
    return torch.randint(0, 5, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


class Calls(unittest.TestCase):
    @on_ranks(3)
    def test_reductions_of_every_type(self, rank):
        for dtype in ALL:
            folds = {"SUM": torch.add} if dtype.is_complex else FOLDS | ({} if dtype.is_floating_point else BITS)
            for (name, fold), form in [(item, form) for item in folds.items() for form in [torch.clone, strided]]:
                op, own = getattr(ReduceOp, name), values(rank, dtype, 6, 7)
                total = functools.reduce(fold, [values(other, dtype, 6, 7) for other in range(3)])
                dist.all_reduce(data := form(own), op)
                same(data, total)
                dist.reduce(data := form(own), 1, op)
                same(data, total if rank == 1 else own)
                dist.reduce_scatter_single(part := form(own[:2]), form(own), op)
                same(part, total.chunk(3)[rank])
                dist.reduce_scatter(part := form(own[:2]), list(form(own).chunk(3)), op)
                same(part, total.chunk(3)[rank])
        dist.all_reduce(mean := torch.tensor(30000 + rank, dtype=torch.int16), ReduceOp.AVG)
        same(mean, 30001)
        dist.all_reduce(scaled := torch.ones(2), dist._make_nccl_premul_sum(rank + 0.5))
        same(scaled, [4.5, 4.5])

    @on_ranks(3)
    def test_moves_of_every_type(self, rank):
        for dtype, form, width in [(d, f, w) for d in ALL for f in [torch.clone, strided] for w in [0, 5]]:
            every = [values(other, dtype, 3, width) for other in range(3)]
            own, blank = form(every[rank]), torch.zeros(3, 3, width, dtype=dtype)
            dist.broadcast(data := form(own), 2)
            same(data, every[2])
            dist.all_gather_single(whole := form(blank), own)
            same(whole, torch.stack(every))
            dist.all_gather(list(whole := form(blank)), own)
            same(whole, torch.stack(every))
            dist.gather(own, list(whole := form(blank)) if rank == 1 else None, 1)
            same(whole, torch.stack(every)) if rank == 1 else None
            if hasattr(dist, "gather_single"):
                dist.gather_single(own, (whole := form(blank)) if rank == 1 else None, 1)
                same(whole, torch.stack(every)) if rank == 1 else None
            dist.scatter(data := form(own), [form(it) for it in every[::-1]] if rank == 0 else None, 0)
            same(data, every[2 - rank])
            dist.all_to_all_single(data := form(own), own)
            same(data, torch.stack(every)[:, rank])

    @on_ranks(3)
    def test_uneven_shared_and_large(self, rank):
        dist.all_to_all_single(
            got := torch.zeros(3 * rank), torch.tensor([1.0, 2, 2]) + 10 * rank, [rank] * 3, [0, 1, 2]
        )
        same(got, torch.tensor([0, 10, 20]).repeat_interleave(rank) + rank)
        dist.all_gather(lists := [torch.zeros(other) for other in range(3)], torch.full((rank,), rank + 0.0))
        same(torch.cat(lists), [1, 2, 2])
        whole = torch.full((3, 700_001), rank + 0.0)
        dist.all_to_all_single(whole, whole)
        same(whole[:, -1], [0, 1, 2])
        dist.reduce_scatter_single(whole[rank], whole)
        dist.all_gather_single(whole, whole[rank])
        same(whole[:, -1], [0, 3, 6])
        dist.broadcast(weight := torch.nn.Parameter(torch.full((2,), rank + 0.0)), 1)
        same(weight.detach(), [1, 1])
        dist.all_reduce(sparse := torch.eye(3)[rank].mul(rank + 1).to_sparse())
        same(sparse.to_dense(), [1, 2, 3])
        dist.all_gather_object(objects := [None] * 3, {"rank": "x" * rank})
        self.assertEqual(objects, [{"rank": "x" * other} for other in range(3)])

    @on_ranks(2)
    def test_async_calls_keep_their_order(self, rank):
        data = strided(torch.ones(100_000))
        works = [dist.all_reduce(data, async_op=True) for _ in range(5)]
        future = dist.all_reduce(data, async_op=True).get_future().then(lambda done: done.value()[0][0] + 1)
        same(future.wait(), 65)
        self.assertTrue(all(work.is_completed() for work in works))
        with dist._coalescing_manager(device=torch.device("cpu")):
            dist.all_reduce(data)
            dist.all_reduce(other := torch.tensor([rank + 1]))
        same(data[-1] + other, [131])
        same(functional.all_gather_single(other, 0, dist.group.WORLD) + 0, [3, 3])

    @on_ranks(3)
    def test_messages(self, rank):
        if rank == 0:
            self.assertEqual(dist.recv(got := strided(torch.zeros(3)), tag=2), 2)
            same(got, [2, 2, 2])
            work = dist.irecv(got, tag=7)
            self.assertRaisesRegex(RuntimeError, "timed out", work.wait, timedelta(milliseconds=50))
            self.assertEqual(dist.recv(torch.zeros(3), tag=1), 1)
        else:
            dist.send(torch.full((3,), rank + 0.0), 0, tag=rank)
        own, other = torch.full((3_000_000,), rank), torch.zeros(3_000_000, dtype=torch.int64)
        ops = [dist.P2POp(dist.isend, own, (rank + 1) % 3), dist.P2POp(dist.irecv, other, (rank - 1) % 3)]
        [work.wait() for work in dist.batch_isend_irecv(ops)]
        same(other[-1], (rank - 1) % 3)
        if rank == 1:
            dist.send(torch.ones(3), 0, tag=7)
        if rank == 0:
            same(work.get_future().wait()[0], [1, 1, 1])

    @on_ranks(4)
    def test_groups_meshes_and_starting_again(self, rank):
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        dist.all_reduce(data := torch.tensor(rank), group=mesh["data"].get_group())
        same(data, 2 + 2 * (rank % 2))
        for _ in range(2):
            if (group := dist.new_group([1, 3])) is not dist.GroupMember.NON_GROUP_MEMBER and rank % 2:
                dist.broadcast(data := torch.tensor(rank), 3, group)
                same(data, 3)
                dist.destroy_process_group(group)
        store = dist.distributed_c10d._get_default_store()
        for _ in range(3):
            dist.destroy_process_group()
            dist.init_process_group("dist", store=store, rank=rank, world_size=4)
            dist.all_reduce(data := torch.tensor(rank))
            same(data, 6)

    @on_ranks(3, backend="gloo")
    def test_a_group_within_a_gloo_job(self, rank):
        group = dist.new_group([0, 2], backend="dist")
        if rank != 1:
            dist.all_reduce(data := torch.tensor(rank + 1), group=group)
            same(data, 4)
        dist.monitored_barrier()
