"""Importing this package registers the backend "dist" with torch.distributed."""

import functools
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from ._group import ProcessGroupDist
from ._start import create_group

__all__ = ["ProcessGroupDist"]

dist.Backend.register_backend("dist", create_group, extended_api=True, devices=["cpu"])
# Newer PyTorch hooks its flight recorder into the groups of all other backends, which fails for one written in Python.
getattr(distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).add("dist")

_gloo_barrier = dist.monitored_barrier


@functools.wraps(_gloo_barrier)
def _monitored_barrier(group: Any = None, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:  # noqa: ANN401
    """PyTorch's own refuses every backend that is not called gloo."""
    chosen = dist.group.WORLD if group is None else group
    if isinstance(chosen, ProcessGroupDist):
        chosen.monitored_barrier(timeout, wait_all_ranks)
    else:
        _gloo_barrier(group, timeout, wait_all_ranks)


dist.monitored_barrier = distributed_c10d.monitored_barrier = _monitored_barrier
