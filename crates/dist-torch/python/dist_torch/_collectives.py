"""The collective calls on tensors. Each returns when it is done."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._native import Group
from ._tensors import ELEMENTS, Staging, buffer, is_plain

SUM, AVG, PRODUCT, MIN, MAX, BAND, BOR, BXOR, PREMUL_SUM = range(9)
OF_BOOLS = {SUM: MAX, MAX: MAX, BOR: MAX, PRODUCT: MIN, MIN: MIN, BAND: MIN, BXOR: BXOR}
ReduceOp = Any


def kind(op: ReduceOp) -> ReduceOp:
    """A `ReduceOp` wraps a `RedOpType`, and callers pass either."""
    return getattr(op, "op", op)


def reduction(op: ReduceOp, dtype: torch.dtype) -> tuple[int, torch.dtype]:
    """The native reduction, and the type in which it runs."""
    number = kind(op).value
    number = SUM if number == PREMUL_SUM else number
    if dtype in ELEMENTS or dtype.is_complex and number in (SUM, AVG):
        return number, dtype
    if dtype.is_complex or dtype is torch.bool and number not in OF_BOOLS:
        raise ValueError(f"tensors of {dtype} cannot be reduced by {kind(op).name}")
    if dtype is torch.bool:
        return OF_BOOLS[number], dtype
    return number, torch.float32 if dtype.is_floating_point else torch.int32


def scaled(tensor: Tensor, op: ReduceOp) -> Tensor:
    """What a rank contributes."""
    return tensor.detach() * op.factor if kind(op).value == PREMUL_SUM else tensor


def check_alike(tensors: Sequence[Tensor], count: int | None = None, ranks: int | None = None) -> None:
    if count != ranks:
        raise ValueError(f"the list must have a tensor for each of {ranks} ranks, not {count}")
    if len(types := {tensor.dtype for tensor in tensors}) > 1:
        raise ValueError(f"the tensors of one call must have one type, not {sorted(map(str, types))}")


def check_parts(whole: Tensor, part: Tensor, ranks: int) -> None:
    check_alike([whole, part])
    if whole.numel() != ranks * part.numel():
        raise ValueError(f"{ranks} parts of {part.numel()} elements do not make a tensor of {whole.numel()}")


class Collectives:
    def __init__(self, native: Group, rank: int, size: int) -> None:
        self.native, self.rank, self.size = native, rank, size

    def allreduce(self, tensors: Sequence[Tensor], op: ReduceOp) -> None:
        for tensor in tensors:
            number = kind(op).value
            if number != PREMUL_SUM and tensor.dtype in ELEMENTS and is_plain(tensor):
                self.native.allreduce(buffer(tensor), number)
            elif tensor.is_sparse and number == SUM:
                self.sum_sparse(tensor)
            else:
                self.reduce(tensor, op, None, tensor)

    def reduce(self, tensor: Tensor, op: ReduceOp, root: int | None, output: Tensor) -> None:
        """Into the root's `output`, or without a root into every rank's."""
        staging, (number, dtype), term = Staging(), reduction(op, tensor.dtype), scaled(tensor, op)
        data = staging.write(output, dtype) if root in (None, self.rank) else staging.read(term, dtype)
        if term is not output and root in (None, self.rank):
            with torch.inference_mode():
                data.copy_(staging.read(term).view_as(data))
        if root is None:
            self.native.allreduce(buffer(data), number)
        else:
            self.native.reduce(buffer(data), number, root)
        staging.finish()

    def sum_sparse(self, tensor: Tensor) -> None:
        own = tensor.detach().coalesce()
        shapes = torch.empty(self.size, own.dim() + 2, dtype=torch.int64)
        self.all_gather_flat([shapes], [torch.tensor([own._nnz(), own.sparse_dim(), *own.shape])])
        if (shapes[:, 1:] != shapes[0, 1:]).any():
            raise ValueError(f"the ranks' sparse dimensions and shapes differ: {shapes[:, 1:].tolist()}")
        counts = shapes[:, 0].tolist()
        indices = [own.indices().new_empty(own.sparse_dim(), count) for count in counts]
        values = [own.values().new_empty(count, *own.values().shape[1:]) for count in counts]
        self.all_gather(indices, own.indices())
        self.all_gather(values, own.values())
        total = torch.sparse_coo_tensor(torch.cat(indices, 1), torch.cat(values), own.shape, check_invariants=True)
        with torch.no_grad():
            tensor.copy_(total.coalesce())

    def broadcast(self, tensors: Sequence[Tensor], root: int, root_tensor: int) -> None:
        staging, source = Staging(), tensors[root_tensor]
        self.native.broadcast(buffer(staging.read(source) if root == self.rank else staging.write(source)), root)
        staging.outputs += [(tensor, source) for tensor in tensors if tensor is not source]
        staging.finish()

    def all_gather_flat(self, wholes: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
        for whole, part in zip(wholes, parts, strict=True):
            check_parts(whole, part, self.size)
            staging = Staging()
            self.native.all_gather(buffer(staging.read(part)), buffer(staging.write(whole)))
            staging.finish()

    def reduce_scatter_flat(self, parts: Sequence[Tensor], wholes: Sequence[Tensor], op: ReduceOp) -> None:
        for part, whole in zip(parts, wholes, strict=True):
            check_parts(whole, part, self.size)
            staging, (number, dtype) = Staging(), reduction(op, part.dtype)
            terms = staging.read(scaled(whole, op), dtype)
            self.native.reduce_scatter(buffer(terms), buffer(staging.write(part, dtype)), number)
            staging.finish()

    def reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], op: ReduceOp) -> None:
        check_alike([output, *inputs], len(inputs), self.size)
        check_parts(output, inputs[self.rank], 1)
        # The output may be one of the inputs that are still to be sent.
        is_shared = any(output.data_ptr() == tensor.data_ptr() for tensor in inputs[self.rank + 1 :])
        for root, tensor in enumerate([tensor.clone() for tensor in inputs] if is_shared else inputs):
            self.reduce(tensor, op, root, output)

    def all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        check_alike([tensor, *outputs], len(outputs), self.size)
        staged = Staging().read(tensor)
        self.exchange("all_gather", 0, dict.fromkeys(range(self.size), staged), dict(enumerate(outputs)))

    def gather(self, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> None:
        check_alike([tensor, *outputs], len(outputs), self.size if root == self.rank else 0)
        self.exchange("gather", root, {root: tensor}, dict(enumerate(outputs)))

    def gather_flat(self, whole: Tensor, part: Tensor, root: int) -> None:
        staging = Staging()
        if root == self.rank:
            check_parts(whole, part, self.size)
        parts = staging.write(whole).detach().view(self.size, part.numel()).unbind() if root == self.rank else ()
        self.gather(parts, part, root)
        staging.finish()

    def scatter(self, tensor: Tensor, inputs: Sequence[Tensor], root: int) -> None:
        check_alike([tensor, *inputs], len(inputs), self.size if root == self.rank else 0)
        self.exchange("scatter", root, dict(enumerate(inputs)), {root: tensor})

    def all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        for tensors in outputs, inputs:
            check_alike([*outputs, *inputs], len(tensors), self.size)
        self.exchange("all_to_all", 0, dict(enumerate(inputs)), dict(enumerate(outputs)))

    def all_to_all_flat(self, output: Tensor, tensor: Tensor, output_rows: list[int], input_rows: list[int]) -> None:
        staging = Staging()
        self.all_to_all(self.split(staging.write(output), output_rows), self.split(staging.read(tensor), input_rows))
        staging.finish()

    def split(self, tensor: Tensor, rows: list[int]) -> Sequence[Tensor]:
        total = tensor.shape[0] if tensor.dim() else 1
        rows = list(rows) or [total // self.size] * self.size
        if len(rows) != self.size or sum(rows) != total:
            raise ValueError(f"{total} rows cannot be split among {self.size} ranks as {rows}")
        return tensor.detach().view(total, math.prod(tensor.shape[1:])).split(rows)

    def exchange(self, operation: str, root: int, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> None:
        staging = Staging()
        inputs = [(rank, buffer(staging.read(tensor))) for rank, tensor in sends.items()]
        outputs = [(rank, buffer(staging.write(tensor))) for rank, tensor in receives.items()]
        self.native.exchange(operation, root, inputs, outputs)
        staging.finish()
