"""64 clients with mixed jobs, bad jobs, cancels and deaths, round after round.

KERNELWIRE_SOAK_SECONDS makes it longer, and with `-s` it prints each round's figures.
"""

import collections
import concurrent.futures
import contextlib
import functools
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import kernelwire as kw
from conftest import flags_for
from examples.tile import add
from problems import gather_reduce, nufft, tensor_product, triangle_attention
from problems.common import relative_error
from support import eventually, http, metric, process_status

SECONDS = float(os.environ.get("KERNELWIRE_SOAK_SECONDS", "0"))
CLIENTS, TENANTS, ACTIONS, FEWEST_ROUNDS = 64, 8, 6, 4
# The clients share one interpreter, so on a busy machine a renewal can take several seconds.
LEASE = 30
PRODUCT = tensor_product.AllPaths(*(tensor_product.natural(n, n) for n in (8, 1, 1)))

# Holds a tensor, keeps jobs in flight and says so, and is killed in the middle of an upload.
DOOMED = """if True:
    import sys, time, numpy as np, kernelwire as kw
    gpu = kw.connect(sys.argv[1], token="token0")
    table = gpu.put(np.ones((1000, 64), np.float32))
    def pause(done, total):
        jobs = [gpu.futures.gather_reduce(table, [[1]], keep=True) for _ in range(50)]
        print(flush=True)
        time.sleep(600)
    gpu.put(np.ones(4 << 20, np.float32), progress=pause)
"""


class Client:
    """Each action checks its own result, with values that no other client has."""

    def __init__(self, gpu, rng):
        self.gpu, self.rng = gpu, rng
        self.table = rng.standard_normal((rng.integers(1, 200), 16), np.float32)
        self.resident = gpu.put(self.table)

    def indices(self):
        return self.rng.integers(-1, len(self.table), (self.rng.integers(1, 20), 3))

    def expect_rows(self, result, indices):
        assert relative_error(result, gather_reduce.definition(self.table, indices)) < 1e-6

    def gather(self):
        batch = [self.indices() for _ in range(8)]
        futures = [self.gpu.futures.gather_reduce(self.resident, each) for each in batch]
        for future, indices in zip(futures, batch, strict=True):
            self.expect_rows(future.result(), indices)

    def keep(self):
        indices = self.indices()
        self.expect_rows(self.gpu.gather_reduce(self.table, indices, keep=True).numpy(), indices)

    def attend(self):
        shape = triangle_attention.Shape(1, 2, 2, *self.rng.integers(1, 24, 2), 8)
        inputs = triangle_attention.random_inputs(
            shape, np.float32, seed=self.rng.integers(1 << 30)
        )
        expected = triangle_attention.triangle_attention(inputs)[0]
        assert relative_error(self.gpu.triangle_attention(*inputs), expected) < 1e-5

    def transform(self):
        seed = self.rng.integers(1 << 30)
        points = nufft.uniform_points((self.rng.integers(20, 100), 2), np.float64, seed)
        modes = nufft.random_values((8, 6), np.float64, seed)
        resident, expected = self.gpu.put(points), nufft.direct_type2(points, modes)
        for _ in range(2):
            assert relative_error(self.gpu.nufft2(resident, modes, eps=1e-9), expected) < 3e-9

    def multiply(self):
        product, rows = kw.TensorProduct(**PRODUCT.arguments()), self.rng.integers(1, 30)
        widths = product.dim_in1, product.dim_in2, product.weight_numel
        operands = [self.rng.standard_normal((rows, width)) for width in widths]
        result = self.gpu.tensor_product(product, *operands)
        assert relative_error(result, PRODUCT.evaluate(*operands)) < 1e-12

    def compute(self):
        """A gradient, a loop, general attention, linear algebra, routing and a tile kernel."""
        gpu, rows = self.gpu, len(self.table)
        weights = self.rng.standard_normal((16, 16), np.float32)

        @gpu.program
        def mixed(table, weights):
            halved, _ = gpu.loop(lambda carry: carry / 2, table, 3)
            keys = table[None, None]
            return (
                gpu.grad(lambda x: (x @ weights).sum())(table),
                gpu.fft(halved, -1),
                gpu.attention(0 * keys, keys, keys)[0, 0, 0],
                gpu.argsort(table[:, 0]),
            )

        gradient, spectrum, mean, order = mixed(self.resident, weights)
        np.testing.assert_allclose(gradient, np.tile(weights.sum(1), (rows, 1)), atol=1e-5)
        assert relative_error(spectrum, np.fft.fft(self.table / 8)) < 1e-6
        np.testing.assert_allclose(mean, self.table.mean(0), atol=1e-5)
        assert np.array_equal(order, np.argsort(self.table[:, 0], kind="stable"))
        total = gpu.tile_kernel(add.kernel, *weights[:2], kw.tile.Output((16,), np.float32))
        assert np.array_equal(total, weights[0] + weights[1])

    def move(self):
        array = np.frombuffer(self.rng.bytes(self.rng.integers(1 << 20, 3 << 20)), np.uint8)
        assert np.array_equal(self.gpu.put(array).numpy(), array)

    def err(self):
        rows = len(self.table)
        with pytest.raises(kw.InvalidArgument, match=f"is {rows}, but table has {rows} rows"):
            self.gpu.gather_reduce(self.resident, [[0, rows]], keep=True)
        with pytest.raises(kw.InvalidArgument, match="must be int32 or int64"):
            self.gpu.gather_reduce(self.resident, [[0.5]])
        with pytest.raises(kw.ResourceExhausted, match="--tenant_memory_mib"):
            self.gpu.nufft1(np.zeros((1, 1)), np.zeros(1, complex), 1 << 25)

    def give_up(self):
        indices = self.indices()
        self.gpu.futures.sleep(0.002, keep=True).cancel()
        with contextlib.suppress(kw.DeadlineExceeded):
            hurried = self.gpu.futures.gather_reduce(
                self.resident, indices, keep=True, timeout=10 ** self.rng.uniform(-5, -1)
            )
            self.expect_rows(hurried.result().numpy(), indices)


def visit(address, round_number, number):
    rng = np.random.default_rng([round_number, number])
    with kw.connect(address, token=f"token{number % TENANTS}", timeout=120) as gpu:
        client = Client(gpu, rng)
        names = ["gather", "keep", "attend", "transform", "multiply", "compute", "err", "give_up"]
        chosen = rng.choice([*names, "move"], ACTIONS, p=[0.1225] * 8 + [0.02])
        for name in chosen:
            getattr(client, name)()
        # Some leave with a job in flight.
        gpu.futures.gather_reduce(client.resident, client.indices(), keep=True)
    return chosen.tolist()


def descriptors(server):
    return len(os.listdir(f"/proc/{server.process.pid}/fd"))


def thread_names(server):
    names = collections.Counter()
    for path in Path(f"/proc/{server.process.pid}/task").glob("*/comm"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            names[path.read_text().strip()] += 1
    return names


@pytest.mark.timeout(SECONDS + 600)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_soak_gets_no_wrong_answer_and_the_server_stays_level(
    serve, device, cache_dir, tmp_path, monkeypatch
):
    # Otherwise the heap and each thread keep what they free, which hides a small leak.
    monkeypatch.setenv("TCMALLOC_AGGRESSIVE_DECOMMIT", "1")
    monkeypatch.setenv("TCMALLOC_MAX_TOTAL_THREAD_CACHE_BYTES", "0")
    tokens = tmp_path / "tokens"
    tokens.write_text("".join(f"tenant{n} token{n}\n" for n in range(TENANTS)))
    flags = [f"--token_file={tokens}", "--tenant_memory_mib=256", f"--lease_seconds={LEASE}"]
    server = serve(*flags_for(device, cache_dir), *flags)
    idle_descriptors = descriptors(server)
    done, levels = collections.Counter(), []
    end = time.monotonic() + SECONDS
    with concurrent.futures.ThreadPoolExecutor(CLIENTS) as threads:
        while len(levels) < FEWEST_ROUNDS or time.monotonic() < end:
            doomed = [sys.executable, "-c", DOOMED, server.address]
            with subprocess.Popen(doomed, stdout=subprocess.PIPE) as victim:
                each = functools.partial(visit, server.address, len(levels))
                visits = threads.map(each, range(CLIENTS))
                assert victim.stdout.readline() == b"\n"
                victim.kill()
            for actions in visits:
                done.update(actions)
            # gRPC opens a few of its own with the first call.
            eventually(lambda: descriptors(server) <= idle_descriptors + 4)
            names = thread_names(server)
            # gRPC's executor gains a thread whenever it is behind, up to two a core, and keeps it.
            assert names["default-executo"] <= 2 * os.cpu_count()
            others = names.total() - names["default-executo"]
            levels.append((process_status(server, "VmRSS") >> 10, others, descriptors(server)))
            print("MiB, other threads and descriptors:", *levels[-1], dict(names))

    for gauge in ("queued_jobs", "running_jobs", "handles", "pool_used_bytes", "derived_bytes"):
        eventually(lambda gauge=gauge: metric(server, gauge) == 0, 2 * LEASE)
    print(f"{metric(server, 'jobs_total'):.0f} jobs in {len(levels)} rounds:", dict(done))
    assert len(done) == 9
    assert metric(server, "jobs_total", status="INTERNAL") == 0
    assert http(server, "/readyz")[0] == 200
    # The first half warms the caches and the heap up.
    middle = len(levels) // 2
    for column, slack in enumerate([24, 8, 4]):
        early = max(level[column] for level in levels[:middle])
        assert statistics.median(level[column] for level in levels[middle:]) <= early + slack
