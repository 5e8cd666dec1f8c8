#!/usr/bin/env python3
"""Times the project beside its peers, taking turns, and prints how many times faster it is than the best of them."""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

import figures

RUN = str(Path(__file__).with_name("run"))
SIZES = "64,4096,65536,1048576,16777216,134217728"
CORE_TO_CORE = [RUN, "loop-shm", "2", "barrier"]
STEADY, ATTEMPTS = 2.4, 4
Turn = dict[str, float]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="cargo xtask bench --peers", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--transport", choices=["shm", "tcp"], default="shm", help="what carries the bytes")
    parser.add_argument("--ranks", type=int, default=2, help="processes")
    parser.add_argument("--ops", default="allreduce", help="collectives, or rpc_sync,rpc_async, or grad_sync")
    parser.add_argument("--bytes", default=SIZES, help="buffer sizes")
    parser.add_argument("--rpc-peer", choices=["torch-rpc", "tarpc-tcp"], default="torch-rpc", help="whose RPC to time")
    parser.add_argument("--repeats", type=int, default=3, help="turns that each side takes")
    parser.add_argument("--ours", default="cargo xtask bench", help="the project's benchmark; empty for peers alone")
    parser.add_argument("--min-mean", type=float, default=0, help="fail if the geometric mean is lower")
    parser.add_argument("--min-cell", type=float, default=0, help="fail if any ratio is lower")
    parser.add_argument("--save", type=Path, metavar="FILE", help="add the figures to FILE, and plot it beside it")
    args = parser.parse_args()
    if args.repeats < 1 or not all(size.isdigit() for size in args.bytes.split(",")):
        parser.error("--repeats must be at least 1, and --bytes whole numbers with commas between them")
    if args.save and not args.ours:
        parser.error("--save needs the project's own figures, so --ours cannot be empty")
    return args


def peers(args: argparse.Namespace, op: str) -> list[str]:
    if op.startswith("rpc"):
        return [args.rpc_peer]
    if op == "grad_sync":
        return ["torch-ddp"]
    if args.transport == "tcp":
        return ["openmpi-tcp", "gloo-tcp"]
    # MPICH never yields its core, so with more ranks than cores it is no serious peer.
    return ["openmpi-shm"] + ["mpich-shm"] * (args.ranks <= len(os.sched_getaffinity(0)))


def sides(args: argparse.Namespace, op: str, size: str) -> dict[str, list[str]]:
    loop = [f"loop-{args.transport}"] * (args.ranks == 2 and op in ("allreduce", "barrier"))
    others = {name: [RUN, name, str(args.ranks), op, size] for name in peers(args, op) + loop}
    flags = ["--transport", args.transport, "--ranks", str(args.ranks), "--ops", op, "--bytes", size, "--json"]
    return {"ours": [*shlex.split(args.ours), *flags], **others} if args.ours else others


def microseconds(command: list[str]) -> float:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if done.returncode or len(rows) != 1:
        sys.exit(f"{done.stderr[-2000:]}\nstatus {done.returncode} and {len(rows)} figures from: {shlex.join(command)}")
    return float(rows[0]["us"])


def turn(commands: dict[str, list[str]]) -> Turn:
    """Each side once, repeated if the cores moved closer or further apart meanwhile."""
    for _ in range(ATTEMPTS):
        distances, times = [microseconds(CORE_TO_CORE)], {}
        for name, command in commands.items():
            times[name] = microseconds(command)
            distances.append(microseconds(CORE_TO_CORE))
        if max(distances) < STEADY * min(distances):
            break
    else:
        print("the machine is unsteady: distrust the next row", file=sys.stderr)
    return {**times, "core-to-core": statistics.median(distances)}


def measure(args: argparse.Namespace, op: str, size: str) -> figures.Cell:
    """The turn with the median ratio."""

    def cell(times: Turn) -> figures.Cell:
        distance = times.pop("core-to-core")
        ratio = min(times[name] for name in peers(args, op)) / times.get("ours", 1)
        return figures.Cell(op, args.transport, args.ranks, int(size), times, distance, ratio)

    cells = sorted((cell(turn(sides(args, op, size))) for _ in range(args.repeats)), key=lambda cell: cell.ratio)
    return cells[(len(cells) - 1) // 2]


def main() -> None:
    args = arguments()
    saved = figures.load(args.save) if args.save and args.save.exists() else []
    cells: list[figures.Cell] = []
    for op in args.ops.split(","):
        for size in ["0"] if op in ("barrier", "grad_sync") else args.bytes.split(","):
            cells.append(cell := measure(args, op, size))
            times = {**cell.us, "core-to-core": cell.core_to_core}
            row = "  ".join(f"{name} {us:<10.2f}" for name, us in times.items())
            print(f"{op:<15}{size:>10} B  µs: {row}" + f"  ratio {cell.ratio:.2f}" * bool(args.ours), flush=True)
            if args.save:
                figures.save(args.save, saved + cells)
    if args.ours:
        mean, worst = statistics.geometric_mean(cell.ratio for cell in cells), min(cells, key=lambda cell: cell.ratio)
        print(f"{mean:.2f}x the best peer (geometric mean); lowest {worst.ratio:.2f}x, {worst.op} at {worst.bytes} B")
        sys.exit(mean < args.min_mean or worst.ratio < args.min_cell)


if __name__ == "__main__":
    main()
