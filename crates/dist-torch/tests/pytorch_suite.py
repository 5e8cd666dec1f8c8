"""Runs the tests of PyTorch's installed distributed_test that apply to Gloo, on Gloo and then on dist.

Arguments, if any, are parts of the tests' names.
"""

import multiprocessing.connection
import os
import re
import sys
import tempfile
from collections import Counter

RANKS = 3
# The suite picks its tests by the backend's name as it is imported.
os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
os.environ["OMP_NUM_THREADS"] = "1"

import dist_torch  # noqa: E402, F401
import torch._dynamo  # noqa: E402, F401
from torch.testing._internal import common_distributed as common  # noqa: E402
from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

# The tests that pass on Gloo alone, by patterns of their names.
EXCEPTIONS = {"^test_(barrier_timeout|monitored_barrier_gloo)": "it expects the words of Gloo's error"}
SKIPS = {skip.exit_code for skip in common.TEST_SKIPS.values()}


class LikeGloo(str):
    """A backend's name that takes the suite's branches for Gloo."""

    def __eq__(self, other):
        return other in ("gloo", str(self))

    def __ne__(self, other):
        return not self == other

    __hash__ = str.__hash__


class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    pass


def rank_main(rank, name, folder, pipe):
    log = os.open(f"{folder}/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    Tests._run(rank, name, f"{folder}/store", pipe)


def outcome(name):
    """The suite's own runner spawns its ranks, which imports PyTorch three times for each test. This one forks."""
    if getattr(getattr(Tests, name), "__unittest_skip__", False):
        return "skipped", ""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TEMP_DIR"] = folder
        for part in ["barrier", "test_dir"]:
            os.mkdir(f"{folder}/{part}")
        os.environ["INIT_METHOD"] = suite.INIT_METHOD = f"file://{folder}/init"
        fork = multiprocessing.get_context("fork")
        pipes = [fork.Pipe() for _ in range(RANKS)]
        ranks = [fork.Process(target=rank_main, args=(rank, name, folder, pipes[rank][1])) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        while any(process.is_alive() for process in ranks) and not any(process.exitcode for process in ranks):
            if not multiprocessing.connection.wait([it.sentinel for it in ranks if it.is_alive()] or [0], 120):
                break
        codes = {process.exitcode for process in ranks}
        for process in ranks:
            process.kill()
            process.join()
        with open(f"{folder}/log", errors="replace") as log:
            return "passed" if codes == {0} else "skipped" if codes & SKIPS else "failed", log.read()[-1500:]


def main():
    names = [name for name in dir(Tests) if name.startswith("test_") and any(it in name for it in sys.argv[1:] or [""])]
    for backends in common.DistTestCases.backend_feature.values():
        backends.add("dist")
    results = {}
    for backend in ["gloo", "dist"]:
        suite.BACKEND = LikeGloo(backend)
        results[backend] = {name: outcome(name) for name in names}
        counts = Counter(result for result, _ in results[backend].values())
        ran = counts["passed"] + counts["failed"]
        print(f"{backend}: {ran} ran, {counts['passed']} passed, {counts['skipped']} were skipped", flush=True)
    is_good = any(result == "passed" for result, _ in results["dist"].values())
    for name in names:
        if results["gloo"][name][0] == "passed" != results["dist"][name][0]:
            reason = next((reason for pattern, reason in EXCEPTIONS.items() if re.search(pattern, name)), None)
            print(f"{name}: {reason or 'FAILED ' + results['dist'][name][1]}")
            is_good &= reason is not None
    sys.exit(not is_good)


if __name__ == "__main__":
    main()
