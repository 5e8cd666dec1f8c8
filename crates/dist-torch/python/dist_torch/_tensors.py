"""Tensors as the native calls take them: contiguous memory of one of ten types."""

import torch
from torch import Tensor

Buffer = tuple[int, int, int]

# In the order in which buffer.rs numbers them.
NAMES = ["uint8", "int8", "int32", "uint32", "int64", "uint64", "float16", "bfloat16", "float32", "float64"]
ELEMENTS = {getattr(torch, name): number for number, name in enumerate(NAMES)}


def is_plain(tensor: Tensor) -> bool:
    """Whether its values lie in a row at its address."""
    return (
        tensor.is_cpu
        and type(tensor) is Tensor
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    )


def buffer(tensor: Tensor) -> Buffer:
    """A plain tensor of any type. Those that the native side lacks travel as their parts or their bytes."""
    address, count, dtype = tensor.data_ptr(), tensor.numel(), tensor.dtype
    if count and (not address or tensor.untyped_storage().nbytes() < tensor.nbytes):
        raise ValueError("the tensor has no memory: its storage has been freed or resized")
    if dtype.is_complex:
        count, dtype = 2 * count, dtype.to_real()
    element = ELEMENTS.get(dtype)
    return (address, tensor.nbytes, 0) if element is None else (address, count, element)


def unwrap(tensor: Tensor) -> Tensor:
    """The same memory as an ordinary tensor on the CPU, outside autograd."""
    if hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()
    if not tensor.is_cpu:
        raise ValueError(
            f'the backend "dist" takes tensors on the CPU, not on {tensor.device}: '
            'move it there, or use new_group(backend="nccl") for it'
        )
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"a {type(tensor).__name__} has no memory of its own: pass the tensor that it holds")
    if tensor.layout is not torch.strided or tensor.is_quantized:
        raise ValueError("this call takes dense tensors. A sparse one can only be summed, by all_reduce")
    return tensor.data.as_subclass(Tensor)


class Staging:
    """The copies that stand in for a call's tensors which are not plain, or whose type cannot be reduced as it is."""

    def __init__(self) -> None:
        self.inputs: list[Tensor] = []
        self.outputs: list[tuple[Tensor, Tensor]] = []

    def read(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        if not is_plain(tensor) or dtype not in (None, tensor.dtype):
            tensor = unwrap(tensor).resolve_conj().resolve_neg().contiguous().to(dtype or tensor.dtype)
        self.inputs.append(tensor)
        return tensor

    def write(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        staged = self.read(tensor, dtype)
        if staged is not tensor and staged.data_ptr() != (target := unwrap(tensor)).data_ptr():
            self.outputs.append((target, staged))
        return staged

    def finish(self) -> None:
        # That mode may write to any tensor, whichever mode or thread has made it.
        for target, staged in self.outputs:
            with torch.inference_mode():
                target.copy_(staged)
