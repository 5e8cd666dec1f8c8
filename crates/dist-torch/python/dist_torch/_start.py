"""Makes a group. The ranks of a new job find each other through the store that PyTorch hands over."""

import json
import os
import secrets
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from . import _native
from ._group import ProcessGroupDist

Master = tuple[str, int] | None


def create_group(options: Any, _backend_options: object) -> ProcessGroupDist:  # noqa: ANN401
    rank, size, ranks = options.group_rank, options.group_size, list(options.global_ranks_in_group)
    world = dist.group.WORLD
    if ranks and isinstance(world, ProcessGroupDist):
        native, is_job = world.subgroup(ranks, options.timeout), False
    else:
        meeting = Meeting(options.store, rank, size, options.timeout)
        run_id, master = meeting.lead() if rank == 0 else meeting.follow()
        native, is_job = _native.Group((rank, size), run_id, master, options.timeout, not ranks), True
    return ProcessGroupDist(native, options.store, rank, size, is_job)


class Meeting:
    """A store's keys outlive a restart or a destroyed group, so each side believes only answers to its own nonce."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.store, self.rank, self.size, self.timeout = store, rank, size, timeout
        self.nonce, self.began = secrets.token_hex(16), time.monotonic()

    def lead(self) -> tuple[str, Master]:
        self.store.set("dist/challenge", json.dumps([self.nonce]))
        replies = {0: [self.nonce, self.nonce, host()]}

        def missing() -> list[int]:
            for rank in range(self.size):
                if rank not in replies and (reply := self.read(f"dist/reply/{rank}"))[:1] == [self.nonce]:
                    replies[rank] = reply
            return [rank for rank in range(self.size) if rank not in replies]

        self.wait(missing)
        master = (self.own_address(), free_port()) if len({reply[2] for reply in replies.values()}) > 1 else None
        self.store.set("dist/plan", json.dumps([[reply[1] for reply in replies.values()], self.nonce, master]))
        return self.nonce, master

    def follow(self) -> tuple[str, Master]:
        answered: list[Any] = []
        plan: list[Any] = []

        def missing() -> list[int]:
            if (challenge := self.read("dist/challenge")) != answered:
                answered[:] = challenge
                self.store.set(f"dist/reply/{self.rank}", json.dumps([*challenge, self.nonce, host()]))
            plan[:] = self.read("dist/plan")
            if plan and self.nonce in plan[0]:
                return []
            # Only the message of a timeout needs to know more.
            if self.waited() < self.timeout.total_seconds() or not answered:
                return [0]
            return [rank for rank in range(1, self.size) if self.read(f"dist/reply/{rank}")[:1] != answered] or [0]

        self.wait(missing)
        return plan[1], plan[2] and tuple(plan[2])

    def read(self, key: str) -> list[Any]:
        return json.loads(self.store.get(key)) if self.store.check([key]) else []

    def waited(self) -> float:
        return time.monotonic() - self.began

    def wait(self, missing: Callable[[], list[int]]) -> None:
        while True:
            is_late = self.waited() >= self.timeout.total_seconds()
            if not (ranks := missing()):
                return
            if is_late:
                names = ", ".join(f"rank {rank}" for rank in ranks[:8])
                raise dist.DistBackendError(f"the group did not start within {self.timeout}: it lacks {names}")
            time.sleep(min(0.001 + self.waited() / 10, 0.2))

    def own_address(self) -> str:
        """An address of this host that the others can reach."""
        store = self.store
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        if isinstance(store, dist.TCPStore):
            family, _, _, _, address = socket.getaddrinfo(store.host, store.port, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                # This only chooses a route, and sends nothing.
                probe.connect(address)
                if not (own := probe.getsockname()[0]).startswith(("127.", "::1")):
                    return own
        return os.environ.get("MASTER_ADDR", "").strip() or socket.gethostname()


def host() -> str:
    """The same for the processes that can meet on a Unix socket."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    if not boot.exists():
        return secrets.token_hex(16)
    return f"{boot.read_text().strip()} {os.stat('/proc/self/ns/net').st_ino} {os.geteuid()}"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]
