"""The process group, with the methods that torch.distributed and PyTorch's C++ call."""

import multiprocessing.util
import os
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._collectives import Collectives, ReduceOp
from ._native import Group
from ._tensors import Staging, buffer
from ._work import Call, Queue, Transfer, Work

Tensors = list[Tensor]
# One of PyTorch's option classes or, from a caller of the short forms, a reduction or a root.
Options = Any

_open_groups: list["ProcessGroupDist"] = []


def listed(tensors: Tensor | Tensors) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def only(items: Any) -> Any:  # noqa: ANN401
    if isinstance(items, Tensor):
        return items
    if len(items) != 1:
        raise ValueError(f"a rank passes one tensor to this call, not {len(items)}")
    return items[0]


def parts(lists: list[Tensors] | Tensors) -> Tensors:
    """A tensor for each rank, or none."""
    return only(lists) if lists and not isinstance(lists[0], Tensor) else lists


def checked(tag: int) -> int:
    if not 0 <= tag < 1 << 32:
        raise ValueError(f"a tag must be from 0 to 2**32 - 1, not {tag}")
    return tag


def op_of(opts: Options, op: ReduceOp) -> ReduceOp:
    return getattr(opts, "reduceOp", op if opts is None else opts)


def root_of(opts: Options, root: int) -> int:
    return getattr(opts, "rootRank", root if opts is None else opts)


class Capabilities:
    """What PyTorch asks a group's backend before it chooses how to make a call."""

    supports_coalescing = supports_splitting = supports_shrinking = False
    options = None

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False


class ProcessGroupDist(dist.ProcessGroup):
    """What `init_process_group("dist")` and `new_group` give."""

    def __init__(self, native: Group, store: dist.Store, rank: int, size: int, is_job: bool) -> None:
        super().__init__(rank, size)
        self._calls: Collectives | None = Collectives(native, rank, size)
        self._queue = Queue(lambda: self._open().native.refuse())
        self._store, self._is_job, self._name, self._description = store, is_job, "", "undefined"
        # A transfer goes on if the program drops its Work.
        self._transfers: list[Transfer] = []
        self._transfers_to_review = 64
        # Unlike atexit, this also runs at the end of a process that multiprocessing has forked.
        self._finalizer = multiprocessing.util.Finalize(None, self._end_with_process, exitpriority=-1 if is_job else 0)
        _open_groups.append(self)

    def _open(self) -> Collectives:
        if self._calls is None:
            raise dist.DistBackendError("this process group has been destroyed")
        return self._calls

    def _start(self, outputs: Tensors, call: Call, opts: Options) -> Work:
        if getattr(opts, "asyncOp", True):
            return self._queue.submit(outputs, call)
        self._queue.run(call)
        return Work(outputs)

    def allreduce(self, tensors: Tensors, opts: Options = None, op: ReduceOp = dist.ReduceOp.SUM) -> Work:
        calls, tensors, op = self._open(), listed(tensors), op_of(opts, op)
        return self._start(tensors, lambda: calls.allreduce([only(tensors)], op), opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Options = None) -> Work:
        calls, op = self._open(), op_of(opts, dist.ReduceOp.SUM)
        return self._start(tensors, lambda: calls.allreduce(tensors, op), opts)

    def reduce(self, tensors: Tensors, opts: Options = None, op: ReduceOp = dist.ReduceOp.SUM, root: int = 0) -> Work:
        calls, tensor, op, root = self._open(), only(tensors), getattr(opts, "reduceOp", op), root_of(opts, root)
        return self._start([tensor], lambda: calls.reduce(tensor, op, root, tensor), opts)

    def broadcast(self, tensors: Tensors, opts: Options = None, root: int = 0) -> Work:
        calls, tensors, root = self._open(), listed(tensors), root_of(opts, root)
        return self._start(tensors, lambda: calls.broadcast(tensors, root, getattr(opts, "rootTensor", 0)), opts)

    def allgather(self, outputs: list[Tensors], tensors: Tensors, opts: Options = None) -> Work:
        calls, wholes = self._open(), parts(outputs)
        return self._start(wholes, lambda: calls.all_gather(wholes, only(tensors)), opts)

    def allgather_coalesced(self, outputs: list[Tensors], tensors: Tensors, opts: Options = None) -> Work:
        calls = self._open()

        def call() -> None:
            for tensor, *wholes in zip(tensors, *outputs, strict=True):
                calls.all_gather(wholes, tensor)

        return self._start([tensor for some in outputs for tensor in some], call, opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Options = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Options = None) -> Work:
        calls = self._open()
        return self._start(outputs, lambda: calls.all_gather_flat(outputs, tensors), opts)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options = None) -> Work:
        calls, output, op = self._open(), only(outputs), op_of(opts, dist.ReduceOp.SUM)
        return self._start([output], lambda: calls.reduce_scatter(output, parts(inputs), op), opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Options = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Options = None) -> Work:
        calls, op = self._open(), op_of(opts, dist.ReduceOp.SUM)
        return self._start(outputs, lambda: calls.reduce_scatter_flat(outputs, tensors, op), opts)

    def gather(self, outputs: list[Tensors], tensors: Tensors, opts: Options = None, root: int = 0) -> Work:
        calls, wholes, root = self._open(), parts(outputs), root_of(opts, root)
        return self._start(wholes, lambda: calls.gather(wholes, only(tensors), root), opts)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Options = None) -> Work:
        calls, root = self._open(), root_of(opts, 0)
        return self._start([output], lambda: calls.gather_flat(output, tensor, root), opts)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options = None, root: int = 0) -> Work:
        calls, output, root = self._open(), only(outputs), root_of(opts, root)
        return self._start([output], lambda: calls.scatter(output, parts(inputs), root), opts)

    def alltoall(self, outputs: Tensors, tensors: Tensors, opts: Options = None) -> Work:
        calls = self._open()
        return self._start(outputs, lambda: calls.all_to_all(outputs, tensors), opts)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: list[int], input_rows: list[int], opts: Options = None
    ) -> Work:
        calls = self._open()
        return self._start([output], lambda: calls.all_to_all_flat(output, tensor, output_rows, input_rows), opts)

    # The names of PyTorch before 2.13, which its callers still use.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Options = None, timeout: timedelta | None = None) -> Work:
        calls, timeout = self._open(), getattr(opts, "timeout", timeout)
        # PyTorch's "not set" is negative.
        timeout = timeout if timeout and timeout > timedelta() else None
        return self._start([], lambda: calls.native.barrier(timeout), opts)

    def monitored_barrier(self, timeout: timedelta | float | None = None, wait_all_ranks: bool = False) -> None:
        """Every barrier names all late ranks."""
        self.barrier(timeout=timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout).wait()

    def send(self, tensors: Tensors, to: int, tag: int) -> Work:
        staging = Staging()
        data = staging.read(only(tensors))
        return self._keep(Transfer(tensors, self._open().native.isend(buffer(data), data, to, checked(tag)), staging))

    def recv(self, tensors: Tensors, source: int | None, tag: int) -> Work:
        staging = Staging()
        data = staging.write(only(tensors))
        return self._keep(
            Transfer(tensors, self._open().native.irecv(buffer(data), data, source, checked(tag)), staging)
        )

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def _keep(self, transfer: Transfer) -> Work:
        is_due = len(self._transfers) >= self._transfers_to_review
        while self._transfers and self._transfers[-1].is_done:
            self._transfers.pop()
        if is_due:
            self._transfers = [kept for kept in self._transfers if not kept.is_completed()]
            self._transfers_to_review = 64 + 2 * len(self._transfers)
        self._transfers.append(transfer)
        return transfer

    def _start_coalescing(self, device: torch.device) -> None:
        """Calls that follow each other need nothing more."""

    def _end_coalescing(self, device: torch.device) -> Work:
        transfers = list(self._transfers)
        return self._queue.submit([], lambda: [transfer.wait() for transfer in transfers].clear())

    def subgroup(self, ranks: list[int], timeout: timedelta) -> Group:
        return self._open().native.subgroup(ranks, timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        calls = self._open()
        self._queue.run(lambda: setattr(calls, "native", calls.native.with_timeout(timeout)))

    def abort(self) -> None:
        self._open().native.abort("its process group was aborted")

    def shutdown(self) -> None:
        if self._calls is None:
            return
        self._queue.close()
        native, self._calls = self._calls.native, None
        self._transfers.clear()
        self._finalizer.cancel()
        _open_groups.remove(self)
        if self._is_job:
            native.leave()

    def _end_with_process(self) -> None:
        if self._calls and (error := getattr(sys, "last_value", None)) and not hasattr(sys, "ps1"):
            # Its calls that are under way may never end.
            self._calls.native.abort(f"it has raised {type(error).__name__}: {error}"[:500])
        self.shutdown()

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def _get_backend(self, device: torch.device) -> Capabilities:
        return Capabilities() if device.type == "cpu" else super()._get_backend(device)

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        return "dist"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def _reset_in_child() -> None:
    """The parent's threads may have held the locks. The child's calls then fail, and do not hang."""
    for group in _open_groups:
        group._queue.reset()


os.register_at_fork(after_in_child=_reset_in_child)
