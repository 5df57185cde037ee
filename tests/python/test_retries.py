"""What the Python client tries again, and what it does not."""

import asyncio
import concurrent.futures
import contextlib
import gc
import threading
import time
import weakref

import numpy as np
import pytest

import kernelwire as kw
from nodes import Node, Relay
from support import TABLE, eventually, metric, occupy, used_bytes

LARGE = np.random.default_rng(0).random((2, 1 << 20), np.float32)
PATIENT = {"retry_seconds": 120}
TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def blocking(gpu, operation, *arguments, **options):
    return getattr(gpu, operation)(*arguments, **options)


def with_timeout(gpu, operation, *arguments, **options):
    return getattr(gpu, operation)(*arguments, **{"timeout": 120} | options)


def as_future(gpu, operation, *arguments, **options):
    return getattr(gpu.futures, operation)(*arguments, **options).result()


def awaited(gpu, operation, *arguments, **options):
    return asyncio.run(getattr(kw.aio.Connection(gpu), operation)(*arguments, **options))


def succeeds(call, *arguments):
    with contextlib.suppress(kw.Unavailable):
        call(*arguments)
        return True
    return False


WAYS = [blocking, with_timeout, as_future, awaited]


@pytest.fixture
def threads():
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        yield pool


def test_calls_made_while_the_server_is_down_wait_for_it(threads):
    with Node() as node, kw.connect(node.address, **PATIENT) as gpu:
        gpu.noop()
        gpu.futures.noop().result()
        node.kill()
        with pytest.raises(kw.Unavailable):
            gpu.noop(timeout=0.5)
        calls = [
            threads.submit(way, gpu, "gather_reduce", table, [[1]], keep=keep)
            for way in WAYS
            for table, keep in [(TABLE, False), (TABLE, True), (LARGE, False)]
        ]
        put = threads.submit(gpu.put, LARGE)
        time.sleep(0.2)
        node.start()
        for call, table in zip(calls, [TABLE, TABLE, LARGE] * 4, strict=True):
            np.testing.assert_array_equal(call.result(), table[1:2])
        np.testing.assert_array_equal(put.result(), LARGE)
        assert metric(node, "jobs_total", operation="gather_reduce") == len(calls)


@pytest.mark.parametrize("way", WAYS)
def test_when_an_answer_is_lost_only_a_job_that_keeps_nothing_runs_again(way):
    with Node() as node, Relay(node.address) as relay, kw.connect(relay.address, **PATIENT) as gpu:
        table = gpu.put(TABLE)
        relay.cut_at = b"first job"
        assert way(gpu, "gather_reduce", table, [[1]], request_id="first job")[0, 0] == 3
        assert metric(node, "jobs_total", status="OK") == 2
        relay.cut_at = b"second job"
        with pytest.raises(kw.Unavailable) as raised:
            way(gpu, "gather_reduce", table, [[1]], request_id="second job", keep=True)
        assert (raised.value.not_run, raised.value.request_id) == (False, "second job")
        gpu.synchronize()
        assert metric(node, "jobs_total", status="OK") == 3


def test_a_job_that_keeps_does_not_run_again_for_a_result_that_could_not_be_fetched():
    with Node() as node, kw.connect(node.address, **PATIENT) as gpu:
        job = kw.Job()
        outputs = (
            job.gather_reduce(np.ones((1, 1 << 16), np.float32), np.zeros((512, 1), np.int32)),
            job.sleep(0, keep=True),
        )
        restart = [node.start, node.kill]

        def progress(done, total):
            while restart:
                restart.pop()()

        with pytest.raises(kw.Unavailable, match="lost a result") as raised:
            gpu.run(job, *outputs, progress=progress)
        assert not raised.value.not_run
        assert metric(node, "jobs_total") == 0


@pytest.mark.parametrize("during", ["upload", "fetch"])
def test_a_restart_during_a_stateless_jobs_transfer_is_survived(during):
    table = np.random.default_rng(0).random((2, 1 << 24), np.float32)
    with Node() as node, kw.connect(node.address, **PATIENT) as gpu:
        restart = [node.start, node.kill]

        def progress(done, total):
            while restart and (total == table.nbytes) == (during == "upload"):
                restart.pop()()

        assert np.array_equal(gpu.gather_reduce(table, [[1]], progress=progress), table[1:])
        assert not restart
        assert gpu.info().device_memory_used_bytes == 0


@pytest.mark.parametrize("retry_seconds", [0, 120])
def test_a_future_never_sends_an_argument_that_its_caller_has_changed(retry_seconds):
    with Node("--streams=1") as node, kw.connect(node.address, retry_seconds=retry_seconds) as gpu:
        with kw.connect(node.address) as other:
            occupy(other, 10)
            table = LARGE.copy()
            future = gpu.futures.gather_reduce(table, [[1]])
            table[:] = 0
            node.kill()
        node.start()
        if retry_seconds:
            np.testing.assert_array_equal(future.result(), LARGE[1:])
        else:
            assert isinstance(future.exception(), kw.Unavailable)


@pytest.mark.usefixtures("brief_collections")
def test_after_a_restart_old_handles_are_not_found_and_new_settings_are_followed():
    with Node("--shared_memory_mib=64") as node, kw.connect(node.address, **PATIENT) as gpu:
        stale, shared = gpu.put(LARGE), gpu.shared_empty(LARGE.shape)
        stale.numpy(out=shared)
        for flags in [["--lease_seconds=2"], ["--shared_memory_mib=64"]]:
            gpu.noop()
            gpu.futures.noop().result()
            node.kill()
            node.start(*flags)
            kept = gpu.gather_reduce(shared, [[1]], keep=True)
            if "lease" in flags[0]:
                time.sleep(2.5)
            np.testing.assert_array_equal(kept, LARGE[1:])
            for way in WAYS:
                with pytest.raises(kw.NotFound, match="restarted"):
                    way(gpu, "gather_reduce", stale, np.zeros((1 << 19, 1), np.int32))
            with pytest.raises(kw.NotFound, match="restarted"):
                stale.numpy()
        assert gpu.shared_empty(4).base is not None


@pytest.mark.parametrize("retry_seconds", [0, 120])
def test_after_a_restart_a_program_is_prepared_again_with_what_it_captured(retry_seconds):
    with Node() as node, kw.connect(node.address, retry_seconds=retry_seconds) as gpu:
        programs = [
            runner.program(lambda indices: gpu.gather_reduce(LARGE, indices) + 1)
            for runner in (gpu, gpu.futures)
        ]
        for _ in range(2):
            rows = programs[0](np.array([[1]])), programs[1](np.array([[1]])).result()
            np.testing.assert_array_equal(rows, [LARGE[1:] + 1] * 2)
            node.kill()
            node.start()
            # With retries off, the broken streams may each fail a call first.
            for way in (blocking, as_future):
                eventually(lambda way=way: succeeds(way, gpu, "noop"))


def test_a_job_that_donates_does_not_run_again_when_its_answer_is_lost():
    with Node() as node, Relay(node.address) as relay, kw.connect(relay.address, **PATIENT) as gpu:
        table = gpu.put(TABLE)
        relay.cut_at = b"the donor"
        with pytest.raises(kw.Unavailable):
            gpu.gather_reduce(kw.donate(table), [[1]], keep=False, request_id="the donor")
        assert metric(node, "jobs_total") == 1


def test_a_full_queue_is_waited_out_by_every_kind_of_call(threads):
    flags = "--streams=1", "--max_queued_jobs=1", "--metrics_listen=127.0.0.1:0"
    with kw.local(*flags, device="cpu", **PATIENT) as gpu:
        occupy(gpu, 1.5)
        gpu.futures.noop()
        cancelled = gpu.futures.device_time()
        calls = [threads.submit(way, gpu, "sleep", 0, keep=True) for way in WAYS]
        eventually(lambda: metric(gpu, "jobs_total", operation="mark") >= 2)
        assert cancelled.cancel()
        assert all(isinstance(call.result(), kw.RemoteTensor) for call in calls)
        assert metric(gpu, "jobs_total", operation="sleep", status="OK") == 2 + len(calls)
        assert metric(gpu, "jobs_total", operation="mark", status="OK") == 0
        assert metric(gpu, "jobs_total", status="RESOURCE_EXHAUSTED") < 300, "there was no backoff"


@pytest.mark.parametrize("way", WAYS)
def test_retries_end_with_the_timeout_with_retry_seconds_and_with_the_connection(way, threads):
    with Node() as node:
        patient = kw.connect(node.address, retry_seconds=1e9)
        brief = kw.connect(node.address, retry_seconds=0.3)
    with pytest.raises((kw.Unavailable, kw.DeadlineExceeded)):
        way(patient, "noop", timeout=0.2)
    started = time.monotonic()
    with brief, pytest.raises(kw.Unavailable) as raised:
        way(brief, "noop")
    assert time.monotonic() - started >= 0.3
    assert raised.value.retryable
    endless = threads.submit(way, patient, "noop")
    time.sleep(0.05)
    patient.close()
    assert isinstance(endless.exception(), kw.Cancelled)


@pytest.mark.parametrize("flag", ["--device_memory_mib=6", "--tenant_memory_mib=6"])
def test_memory_that_tensors_hold_is_not_waited_for(flag):
    with kw.local(flag, device="cpu", retry_seconds=1e9) as gpu:
        blocker, indices = gpu.put(LARGE[0]), np.zeros((1000, 1), np.int32)
        for call in (
            lambda: gpu.put(LARGE[0]),
            lambda: gpu.gather_reduce(LARGE[:1, :1024], indices),
        ):
            with pytest.raises(kw.ResourceExhausted) as raised:
                call()
            assert raised.value.retryable
        blocker.release()
        assert call().shape == (1000, 1024)


@pytest.mark.parametrize("way", WAYS)
def test_a_call_that_overtakes_a_release_gets_that_memory(way, monkeypatch):
    with kw.local("--device_memory_mib=6", device="cpu", retry_seconds=0) as gpu:
        rpcs = gpu._client.servers.only.rpcs
        release = rpcs.release

        def slow_release(*arguments, **options):
            time.sleep(0.1)
            return release(*arguments, **options)

        monkeypatch.setattr(rpcs, "release", slow_release)
        # Each of these takes 4 MiB, which it drops at once.
        row, indices = LARGE[:1, :1024], np.zeros((1024, 1), np.int32)
        expected = row.repeat(1024, 0)
        np.testing.assert_array_equal(way(gpu, "gather_reduce", row, indices), expected)
        assert way(gpu, "gather_reduce", expected, indices[:1]).shape == row.shape
        assert way(gpu, "gather_reduce", row, indices, keep=True).shape == expected.shape
        np.testing.assert_array_equal(way(gpu, "gather_reduce", row, indices), expected)
        np.testing.assert_array_equal(gpu.put(expected).numpy(), expected)


def test_a_private_server_that_has_died_is_not_waited_for():
    with kw.local(device="cpu", retry_seconds=1e9) as gpu:
        gpu.server.process.kill()
        gpu.server.process.wait()
        with pytest.raises(kw.Unavailable):
            gpu.noop()


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("way", [blocking, with_timeout])
def test_a_failed_call_leaves_no_cycle_that_holds_its_arguments(gpu, way, no_collector):
    def fail():
        with contextlib.suppress(kw.InvalidArgument):
            way(gpu, "gather_reduce", gpu.put(TABLE), np.full((1, 1 << 19), 9))
        with contextlib.suppress(kw.InvalidArgument):
            gpu.softmax(gpu.put(TABLE), "last")
        with contextlib.suppress(kw.DeadlineExceeded):
            gpu.put(LARGE).numpy(timeout=1e-9)

    before = used_bytes(gpu)
    fail()
    assert used_bytes(gpu) <= before


def test_a_failed_future_holds_no_argument_and_a_dropped_connection_no_thread():
    with Node() as node:
        before = set(threading.enumerate())
        gpu = kw.connect([node.address, node.address.replace("127.0.0.2", "127.0.0.3")])
        future = gpu.futures.gather_reduce(gpu.put(TABLE), [[9]])
        assert isinstance(future.exception(), kw.InvalidArgument)
        eventually(lambda: gc.collect() >= 0 and node.info().device_memory_used_bytes == 0)
        client = weakref.ref(gpu._client)
        del gpu, future
        eventually(lambda: gc.collect() >= 0 and client() is None)
        eventually(lambda: set(threading.enumerate()) <= before)


@pytest.mark.parametrize("way", WAYS)
def test_a_request_id_and_trace_context_come_back_with_an_error(gpu, way):
    with pytest.raises(kw.InvalidArgument) as raised:
        way(gpu, "sleep", -1, request_id="é 1", traceparent=TRACEPARENT)
    assert (raised.value.request_id, raised.value.traceparent) == ("é 1", TRACEPARENT)
    with pytest.raises(kw.InvalidArgument, match="request_id must be a string"):
        way(gpu, "noop", request_id=7)


def test_a_request_id_and_trace_context_come_back_with_the_timing(gpu):
    for timeout in (None, 120):
        gpu.noop(request_id="é 1", traceparent=TRACEPARENT, timeout=timeout)
        assert (gpu.last_timing.request_id, gpu.last_timing.traceparent) == ("é 1", TRACEPARENT)
    futures = [gpu.futures.noop(request_id=f"job {i}") for i in range(3)]
    concurrent.futures.wait(futures)
    assert [future.timing.request_id for future in futures] == ["job 0", "job 1", "job 2"]
    gpu.noop()
    assert gpu.last_timing.request_id == ""
