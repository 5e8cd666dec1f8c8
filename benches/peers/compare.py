#!/usr/bin/env python3
"""Times the project beside its peers, taking turns, and prints how many times faster it is than the best of them."""

import argparse
import json
import os
import platform
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

import figures

RUN = str(Path(__file__).with_name("run"))
SIZES = "64,4096,65536,100000,1048576,3000000,16777216,134217728"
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
    parser.add_argument("--touch", action="store_true", help="write the input and read the output around each call")
    parser.add_argument("--buffers", default="plain", help="ours: plain, shared (from `alloc`), or plain,shared")
    parser.add_argument("--rpc-peer", choices=["torch-rpc", "tarpc-tcp"], default="torch-rpc", help="whose RPC to time")
    parser.add_argument("--repeats", type=int, default=3, help="turns that each side takes")
    parser.add_argument("--ours", default="cargo xtask bench", help="the project's benchmark; empty for peers alone")
    parser.add_argument("--min-mean", type=float, default=0, help="fail if the mean for near cores is lower")
    parser.add_argument("--min-cell", type=float, default=0, help="fail if any ratio is lower")
    parser.add_argument("--save", type=Path, metavar="FILE", help="add the figures to FILE, and plot it beside it")
    args = parser.parse_args()
    if args.repeats < 1 or not all(size.isdigit() for size in args.bytes.split(",")):
        parser.error("--repeats must be at least 1, and --bytes whole numbers with commas between them")
    args.buffers = list(dict.fromkeys(args.buffers.split(",")))
    if not set(args.buffers) <= set(figures.BUFFERS):
        parser.error("--buffers must be plain, shared, or plain,shared")
    if args.save and not args.ours:
        parser.error("--save needs the project's own figures, so --ours cannot be empty")
    return args


def peers(args: argparse.Namespace, op: str) -> list[str]:
    if op.startswith("rpc"):
        return [args.rpc_peer]
    if op == "grad_sync":
        return ["torch-ddp"]
    if args.transport == "tcp":
        return ["openmpi-tcp"] + ["gloo-tcp"] * (not args.touch)
    # MPICH and Intel MPI never yield their cores, so with more ranks than cores they are no serious peers.
    others = ["mpich-shm"] + ["intelmpi-shm"] * (platform.machine() == "x86_64")
    return ["openmpi-shm"] + others * (args.ranks <= len(os.sched_getaffinity(0)))


def sides(args: argparse.Namespace, op: str, size: str) -> dict[str, list[str]]:
    loop = [f"loop-{args.transport}"] * (args.ranks == 2 and op in ("allreduce", "barrier") and not args.touch)
    others = {name: [RUN, name, str(args.ranks), op, size] for name in peers(args, op) + loop}
    flags = ["--transport", args.transport, "--ranks", str(args.ranks), "--ops", op, "--bytes", size, "--json"]
    ours = [*shlex.split(args.ours), *flags, *["--touch"] * args.touch]
    return {**{kind: [*ours, "--buffers", kind] for kind in args.buffers}, **others} if args.ours else others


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


def measure(args: argparse.Namespace, op: str, size: str) -> list[figures.Cell]:
    """For each kind of our buffers and each distance of the cores that was met, the turn with the median ratio."""

    def cell(turn: Turn, kind: str) -> figures.Cell:
        others = {name: us for name, us in turn.items() if name not in (*args.buffers, "core-to-core")}
        times = {"ours": turn[kind], **others} if args.ours else others
        ratio = min(times[name] for name in peers(args, op)) / times.get("ours", 1)
        work = (op, args.transport, args.ranks, int(size))
        return figures.Cell(*work, times, turn["core-to-core"], ratio, args.touch, kind)

    turns = [turn(sides(args, op, size)) for _ in range(args.repeats)]
    cells = [cell(turn, kind) for turn in turns for kind in args.buffers]
    cells.sort(key=lambda cell: (cell.title(), cell.ratio))
    return [alike[(len(alike) - 1) // 2] for _, alike in figures.by_work(cells)]


def row(cell: figures.Cell) -> str:
    times = "  ".join(f"{name} {us:<10.2f}" for name, us in {**cell.us, "core-to-core": cell.core_to_core}.items())
    ratio = f"  ratio {cell.ratio:.2f}" * ("ours" in cell.us)
    return f"{cell.op:<15}{cell.bytes:>10} B  {cell.buffers:<6}  µs: {times}{ratio}"


def summarize(args: argparse.Namespace, cells: list[figures.Cell]) -> bool:
    """Gives whether the cells reach what was asked for."""
    mean, worst = figures.mean_ratio(cells), min(cells, key=lambda cell: cell.ratio)
    lowest = f"lowest {worst.ratio:.2f}x, {worst.op} at {worst.bytes} B"
    work = f"{worst.buffers} buffers, {'far' if worst.is_far() else 'near'} cores, {len(cells)} cells"
    print(f"{work}: {mean:.2f}x the best peer (geometric mean); {lowest}")
    return bool((worst.is_far() or mean >= args.min_mean) and worst.ratio >= args.min_cell)


def main() -> None:
    args = arguments()
    os.environ.pop("PEERS_TOUCH", None)
    if args.touch:
        os.environ["PEERS_TOUCH"] = "1"
    saved = figures.load(args.save) if args.save and args.save.exists() else []
    cells: list[figures.Cell] = []
    for op in args.ops.split(","):
        for size in ["0"] if op in ("barrier", "grad_sync") else args.bytes.split(","):
            measured = measure(args, op, size)
            print("\n".join(map(row, measured)), flush=True)
            cells += measured
            if args.save:
                figures.save(args.save, saved + cells)
    if args.ours:
        groups: dict[tuple[bool, str], list[figures.Cell]] = {}
        for cell in cells:
            groups.setdefault((cell.is_far(), cell.buffers), []).append(cell)
        reached = [summarize(args, groups[key]) for key in sorted(groups)]
        sys.exit(not all(reached))


if __name__ == "__main__":
    main()
