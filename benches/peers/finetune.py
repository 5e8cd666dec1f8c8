#!/usr/bin/env python3
"""Times dist-llama beside PyTorch with transformers and PEFT, on the same model and rows. README.md has the method."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
FLAGS = {"ddp": [], "full-shard": ["--strategy", "full-shard"], "lora": ["--lora", "8"]}
SPLITS = ["tensor", "pipeline"]
# The tokens of a step, on all ranks together, unless that leaves a rank without a row.
STEP_TOKENS = 1024
Results = dict[str, float]


def last_line(*command: object) -> str:
    threads = dict.fromkeys(["RAYON_NUM_THREADS", "OMP_NUM_THREADS"], "1")
    done = subprocess.run([str(word) for word in command], env=os.environ | threads, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(done.stderr)
    return done.stdout.splitlines()[-1]


def turn(args: argparse.Namespace, model: str, data: Path, batch: int, mode: str) -> list[Results]:
    """Ours, PyTorch's, and for a split model ours on one rank."""
    flags = ["--model", model, "--data", data, "--batch", batch, "--steps", args.steps, "--no-save"]
    command = [args.ours, "finetune", *flags, "--in-order", "--lr", "1e-5", "--seq-len", "1000000", "--json"]
    ours = json.loads(last_line(*command, "--ranks", args.ranks, *FLAGS.get(mode, [f"--{mode}", args.ranks])))
    peer = "torch-split" if mode in SPLITS else "torch-finetune"
    theirs = json.loads(last_line(HERE / "run", peer, args.ranks, model, data, batch, args.steps, mode))
    # The two draw other adapters, which count from the second step on.
    for key in ["first_loss"] if mode == "lora" else ["first_loss", "loss"]:
        if abs(ours[key] - theirs[key]) > 2e-3:
            sys.exit(f"{mode}: the {key} is {ours[key]}, but PyTorch's is {theirs[key]}")
    return [ours, theirs] + ([json.loads(last_line(*command))] if mode in SPLITS else [])


def generate(args: argparse.Namespace, model: str) -> None:
    command = [args.ours, "generate", "--model", model, "--raw", "--prompt", "Once upon a time", "--json"]

    def speed(ranks: int) -> float:
        return float(json.loads(last_line(*command, "--tensor", ranks))["tokens_per_second"])

    turns = sorted(((speed(args.ranks), speed(1)) for _ in range(args.turns)), key=lambda pair: pair[0] / pair[1])
    split, one = turns[(len(turns) - 1) // 2]
    print(f"generate --tensor {args.ranks}: {split:.1f} tokens/s, {split / one:.2f} times one rank's {one:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="cargo xtask bench --finetune", description=__doc__)
    parser.add_argument("--ours", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=4, help="of which the first is not timed")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--modes", default=",".join(FLAGS), help="also tensor, pipeline and generate")
    parser.add_argument("--tokens", default="128,1024", help="the lengths of a row")
    args = parser.parse_args()

    python = Path(last_line(HERE / "run", "env", "transformers")) / "python"
    fetch = "import sys, huggingface_hub as h; print(h.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:]))"
    is_folder = Path(args.model).is_dir()
    model = args.model if is_folder else last_line(python, "-c", fetch, args.model, "*.json", "*.safetensors")
    modes = args.modes.split(",")
    if "generate" in modes:
        modes.remove("generate")
        generate(args, model)
    heads = ["Tokens/s", "PyTorch", "Ratio", "To one rank", "MiB a rank", "PyTorch", "Ratio", "To one rank"]
    print("| | Batch | " + " | ".join(heads) + " |\n" + "|---" * 10 + "|")
    for tokens in map(int, args.tokens.split(",")):
        batch = args.ranks * max(1, STEP_TOKENS // tokens // args.ranks)
        draws = random.Random(0)
        rows = [{"input_ids": draws.choices(range(100, 1000), k=tokens)} for _ in range(batch * args.steps)]
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder) / "rows.jsonl"
            data.write_text("".join(json.dumps(row) + "\n" for row in rows))
            for mode in modes:
                turns = [turn(args, model, data, batch, mode) for _ in range(args.turns)]
                turns.sort(key=lambda pair: pair[0]["tokens_per_second"] / pair[1]["tokens_per_second"])
                cells = [mode, f"{batch} x {tokens}"]
                for key, unit in [("tokens_per_second", 1), ("peak_rss_bytes", 1 << 20)]:
                    ours, theirs, *one = (side[key] / unit for side in turns[(len(turns) - 1) // 2])
                    cells += [f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"]
                    cells += [f"{ours / one[0]:.2f}" if one else ""]
                print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
