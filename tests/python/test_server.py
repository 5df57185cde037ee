"""The server as a program: flags, logs, health, reflection, metrics and stopping."""

import base64
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import grpc
import numpy as np
import pytest

import kernelwire as kw
from conftest import why_no_gpu
from support import TABLE, eventually, metric, occupy

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def health(channel):
    """Return HealthCheckResponse's bytes: its field 1 is 1 for SERVING and 2 for NOT_SERVING."""
    return channel.unary_unary("/grpc.health.v1.Health/Check")(b"")


def test_help_and_version():
    assert run("kernelwire-server", "--version").stdout == f"kernelwire-server {kw.__version__}\n"
    usage = run("kernelwire-server", "--help").stdout
    assert '"127.0.0.1:50051"' in usage
    assert "--device_memory_mib" in usage


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--device=tpu", '--device is "tpu", but must be auto, cuda or cpu'),
        ("--streams=0", "--streams is 0, but must be from 1 to 64"),
        ("--lease_seconds=nan", "--lease_seconds is nan"),
        ("--log_format=xml", "--log_format"),
        ("--log_level=loud", "--log_level"),
        ("--listen=50051", "--listen: .* is not HOST:PORT"),
        ("--listen=0.0.0.0:0", "--listen: .* pass --insecure"),
        ("--metrics_listen=127.0.0.1:65536", "--metrics_listen: .* is not HOST:PORT"),
        ("--no_such_flag", "Unknown command line flag 'no_such_flag'"),
        ("serve", '"serve" is not a flag'),
    ],
)
def test_a_wrong_setting_stops_the_start_with_its_name(flag, message):
    with pytest.raises(kw.Unavailable, match=message):
        kw.local(flag, device="cpu")


def test_an_address_in_use_is_refused():
    with (
        kw.LocalServer("--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0", device="cpu") as tcp,
        kw.local(device="cpu") as unix,
    ):
        for flag in [
            f"--listen={tcp.address}",
            f"--metrics_listen={tcp.metrics_address}",
            f"--listen={unix.server.address}",
        ]:
            with pytest.raises(kw.Unavailable, match="it is in use"):
                kw.local(flag, device="cpu")


def test_without_a_gpu_auto_takes_the_cpu_and_cuda_fails(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    with kw.local() as gpu:
        assert gpu.info().backend == "cpu"
        assert "using the CPU, since" in gpu.server.log.read_text()
    with pytest.raises(kw.Unavailable, match="--device=cuda: "):
        kw.local(device="cuda")


def test_json_logs_keep_a_clients_text_as_text():
    with kw.local("--log_format=json", "--log_level=debug", device="cpu") as gpu:
        job = kw.Job()
        with pytest.raises(kw.InvalidArgument):
            gpu.run(job, kw.Value(job, '"}\n{"level": "forged {}'))
        lines = [json.loads(line) for line in gpu.server.log.read_text().splitlines()]
    assert {line["level"] for line in lines} == {"info", "debug"}
    assert "forged {}" in lines[-1]["message"]


def test_info_describes_the_server(gpu, backend):
    info = gpu.info()
    assert (info.version, info.backend) == (kw.__version__, backend.removesuffix("_portable"))
    assert {"gather_reduce", "tensor_product", "triangle_attention", "nufft1"} <= {*info.operations}
    assert gpu.put(TABLE).handle.startswith(info.instance)


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_finds_the_services_and_runs_a_job_from_json(start):
    grpcurl, address = ("grpcurl", "-plaintext"), start().server.address
    assert "grpc.health.v1.Health" in run(*grpcurl, address, "list").stdout
    assert "SERVING" in run(*grpcurl, address, "grpc.health.v1.Health/Check").stdout
    job = (ROOT / "examples/gather_reduce.json").read_text()
    reply = run(*grpcurl, "-d", "@", address, "kernelwire.v1.KernelwireService/Run", input=job)
    data = json.loads(reply.stdout)["results"][0]["tensor"]["data"]
    assert np.frombuffer(base64.b64decode(data), np.float32).tolist() == [101]


def test_the_cpp_example_runs(start):
    assert run("gather_reduce_example", start().server.address).stdout == "101\n202\n"


def test_the_demo_finds_four_right_answers(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    demo = run(
        sys.executable, ROOT / "examples/demo.py", f"--cache_dir={tmp_path}", env=environment
    )
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert demo.stdout.count("right: error") == 4


def test_the_counters_equal_the_clients_tally_and_the_gauges_return_to_zero(start):
    gpu = start()
    table, indices = gpu.put(TABLE), np.array([[1, 2]], np.int32)
    for _ in range(5):
        gpu.gather_reduce(table, indices)
    for bad in (indices + 3, indices.astype(float)):
        with pytest.raises(kw.InvalidArgument):
            gpu.gather_reduce(table, bad)
    job = kw.Job()
    job.noop()
    gpu.run(job, job.device_time())
    assert metric(gpu, "handles") == 1
    table.release()

    assert metric(gpu, "jobs_total", operation="gather_reduce", status="OK") == 5
    assert metric(gpu, "jobs_total", operation="gather_reduce", status="INVALID_ARGUMENT") == 2
    assert metric(gpu, "jobs_total", operation="mixed") == 1
    assert metric(gpu, "jobs_total") == 8
    for phase in ("queue", "compile", "upload", "prepare", "compute", "download", "total"):
        assert metric(gpu, "job_phase_seconds_count", phase=phase) == 6
    assert metric(gpu, "job_phase_seconds_sum", phase="compute") > 0
    assert metric(gpu, "transferred_bytes_total", direction="upload") == 48 + 6 * 8
    assert metric(gpu, "transferred_bytes_total", direction="download") == 6 * 12 + 8
    assert metric(gpu, "cache_hits_total", cache="plan") == 6
    assert metric(gpu, "pool_budget_bytes", pool="host") == 256 << 20
    for gauge in ("queued_jobs", "running_jobs", "handles", "pool_used_bytes", "derived_bytes"):
        assert metric(gpu, gauge) == 0


def test_compiled_kernels_survive_a_restart_and_a_truncated_entry_is_rebuilt(tmp_path):
    if why_no_gpu():
        pytest.skip(why_no_gpu())
    product = kw.TensorProduct("1o", "1o", "1e", [(0, 0, 0, "uvu", False)])
    x, y, z = np.eye(3, dtype=np.float32)[:, None]

    def hits_and_misses():
        with kw.local(
            f"--cache_dir={tmp_path}", "--metrics_listen=127.0.0.1:0", device="cuda"
        ) as gpu:
            np.testing.assert_allclose(gpu.tensor_product(product, x, y), z / 2**0.5, rtol=1e-6)
            return [
                metric(gpu, f"cache_{each}_total", cache="kernel") for each in ("hits", "misses")
            ]

    assert hits_and_misses() == [0, 1]
    assert hits_and_misses() == [1, 0]
    (entry,) = tmp_path.iterdir()
    os.truncate(entry, entry.stat().st_size - 100)
    assert hits_and_misses() == [0, 1]
    assert hits_and_misses() == [1, 0]


def test_sigterm_drops_health_lets_accepted_jobs_finish_and_exits_zero(start):
    gpu = start("--streams=1", "--drain_seconds=30")
    with grpc.insecure_channel(gpu.server.address) as channel:
        assert health(channel) == b"\x08\x01"
        running, waiting = occupy(gpu, 1), gpu.futures.gather_reduce(TABLE, [[1]])
        eventually(lambda: gpu.info().queued_jobs == 1)
        gpu.server.process.terminate()
        eventually(lambda: health(channel) == b"\x08\x02")
    with pytest.raises(kw.Unavailable, match="draining") as raised:
        gpu.noop()
    assert raised.value.retryable
    assert running.result() >= 1
    assert waiting.result().tolist() == [[3, 4, 5]]
    assert gpu.server.process.wait(30) == 0


def test_large_results_of_accepted_jobs_can_be_fetched_after_sigterm(start):
    gpu = start("--streams=1", "--drain_seconds=30")
    row = gpu.put(np.ones((1, 1 << 20), np.float32))
    occupy(gpu, 0.5)
    slowly = [
        gpu.futures.gather_reduce(row, [[0]], progress=lambda *_: time.sleep(0.3)) for _ in range(6)
    ]
    eventually(lambda: metric(gpu, "queued_jobs") == 6)
    gpu.server.process.terminate()
    assert all(future.result().all() for future in slowly)
    assert gpu.server.process.wait(20) == 0


def test_a_client_carries_on_after_a_restart_and_old_handles_are_not_found(start):
    first = start("--shared_memory_mib=64")
    with kw.connect(first.server.address, retry_seconds=0) as gpu:
        table, shared = gpu.put(TABLE), gpu.shared_empty(1 << 19)
        shared[:] = gpu.put(np.ones(1 << 19)).numpy()
        gpu.noop()
        gpu.futures.noop().result()
        first.close()
        with pytest.raises(kw.Unavailable):
            gpu.noop()
        start(f"--listen={first.server.address}", "--shared_memory_mib=64")
        eventually(lambda: gpu.futures.noop().exception() is None)
        with pytest.raises(kw.NotFound, match="restarted"):
            gpu.gather_reduce(table, [[0]])
        assert gpu.put(shared).numpy().all()


def test_a_local_server_dies_with_its_parent():
    script = (
        "import kernelwire as kw, time; gpu = kw.local(device='cpu');"
        "print(gpu.server.address, flush=True); time.sleep(60)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, text=True
    ) as parent:
        socket = Path(parent.stdout.readline().strip().removeprefix("unix:"))
        assert socket.parent.stat().st_mode & 0o077 == 0
        parent.send_signal(signal.SIGKILL)
    eventually(lambda: not socket.exists())
    shutil.rmtree(socket.parent)
