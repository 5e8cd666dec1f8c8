"""PyTorch's ways of training run unchanged, and under each launcher."""

import copy
import os
import socket
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from ranks import on_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

GUIDE = Path(__file__).parents[3] / "docs/pytorch.md"


def start():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 5))
    return model, copy.deepcopy(model), torch.randn(8, 6)


def train(model, inputs):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    for _ in range(3):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


class Training(unittest.TestCase):
    @on_ranks()
    def test_ddp(self, rank):
        model, alone, inputs = start()
        ddp = DistributedDataParallel(model, find_unused_parameters=True)
        assert_close(train(ddp, inputs.chunk(2)[rank]), train(alone, inputs))

    @on_ranks(4)
    def test_fsdp2_with_tensor_parallelism_and_a_checkpoint(self, rank):
        model, alone, inputs = start()
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model, mesh=mesh["data"])
        assert_close(train(model, inputs.chunk(2)[rank // 2]), train(alone, inputs))
        folder, loaded = os.environ["TEST_FOLDER"] + "/saved", start()[0].state_dict()
        checkpoint.save(model.state_dict(), checkpoint_id=folder)
        checkpoint.load(loaded, checkpoint_id=folder)
        assert_close(loaded, alone.state_dict())

    @on_ranks()
    def test_a_pipeline(self, rank):
        model, alone, inputs = start()
        part, targets = [model[:2], model[2:]][rank], torch.ones(8, 5)
        schedule = Schedule1F1B(PipelineStage(part, rank, 2, torch.device("cpu")), 4, nn.functional.mse_loss)
        schedule.step(target=targets) if rank else schedule.step(inputs)
        nn.functional.mse_loss(alone(inputs), targets).backward()
        assert_close(model[2 * rank].weight.grad, alone[2 * rank].weight.grad)

    def test_the_guide_under_each_launcher(self):
        program = GUIDE.read_text().split("```python\n")[1].split("```")[0]
        spawning = (
            "import os, runpy, torch\n"
            "def rank(number):\n"
            "    os.environ.update(RANK=str(number), WORLD_SIZE='2')\n"
            "    runpy.run_path('train.py')\n"
            "if __name__ == '__main__':\n"
            "    torch.multiprocessing.spawn(rank, nprocs=2)\n"
        )
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "train.py").write_text(program)
            Path(folder, "spawning.py").write_text(spawning)
            for launcher in ["torchrun", "distrun", "spawn"]:
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", 0))
                    port = str(probe.getsockname()[1])
                torchrun = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {port} --nproc-per-node 2"
                command, settings = {
                    "torchrun": ([sys.executable, *torchrun.split(), "train.py"], {}),
                    "distrun": ([os.environ["DISTRUN"], "-n", "2", sys.executable, "train.py"], {}),
                    "spawn": ([sys.executable, "spawning.py"], {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}),
                }[launcher]
                done = subprocess.run(command, cwd=folder, env=os.environ | settings, capture_output=True, text=True)
                self.assertEqual((done.returncode, done.stdout.count("loss 0.0000")), (0, 2), launcher + done.stderr)
