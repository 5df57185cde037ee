"""Futures, asyncio, priorities, deadlines, cancellation, admission and the diagnostics."""

import asyncio
import concurrent.futures
import os
import queue
import signal
import threading

import grpc
import numpy as np
import pytest

import kernelwire as kw
from kernelwire.v1 import service_pb2 as pb
from support import TABLE, Stub, eventually, metric, occupy, refusal, request, used_bytes

SLEEP = 'job { steps { outputs: "t" sleep { seconds: %s } } outputs { name: "t" } }'


def test_futures_are_answered_as_they_finish(start):
    gpu = start()
    gpu.gather_reduce(TABLE, [[0]])
    slow = occupy(gpu, 1.5)
    assert gpu.futures.gather_reduce(TABLE, [[1]]).result().tolist() == [[3, 4, 5]]
    assert not slow.done()
    assert slow.result() >= 1.5
    assert slow.timing.compute >= 1.49


def test_among_many_futures_a_bad_index_fails_its_own_job_alone(gpu):
    futures = [gpu.futures.gather_reduce(TABLE, [[i % 5]]) for i in range(500)]
    for i, future in enumerate(futures):
        if i % 5 == 4:
            assert isinstance(future.exception(), kw.InvalidArgument)
        else:
            assert future.result().tolist() == [TABLE[i % 5].tolist()]


def test_a_future_carries_large_arguments_and_results(gpu):
    table = np.random.default_rng(0).random((2, 1 << 20), np.float32)
    np.testing.assert_array_equal(gpu.futures.gather_reduce(table, [[1]]).result(), table[1:])


def test_higher_priorities_run_first(start):
    gpu = start("--streams=1")
    occupy(gpu, 0.5)
    times = {priority: gpu.futures.device_time(priority=priority) for priority in (0, -1, 7, 3)}
    assert sorted(times, key=lambda priority: times[priority].result()) == [7, 3, 0, -1]


def test_expired_and_cancelled_jobs_never_launch(start):
    gpu = start("--streams=1")
    busy = occupy(gpu, 1.5)
    with pytest.raises(kw.DeadlineExceeded, match="before the job started"):
        gpu.noop(TABLE, timeout=0.05)
    assert isinstance(gpu.futures.noop(TABLE, timeout=0.05).exception(), kw.DeadlineExceeded)
    cancelled = gpu.futures.noop(TABLE)
    assert cancelled.cancel()
    unary = Stub(gpu).Run.future(request(SLEEP % 10))
    eventually(lambda: metric(gpu, "jobs_total", status="CANCELLED") == gpu.info().queued_jobs == 1)
    unary.cancel()
    eventually(lambda: gpu.info().queued_jobs == 0)
    assert not busy.done()
    gpu.synchronize()
    assert metric(gpu, "transferred_bytes_total", direction="upload") == 0
    assert metric(gpu, "jobs_total", status="OK") == 2


def test_cancels_arrive_behind_waiting_jobs_with_large_results(start):
    gpu = start("--streams=1")
    row = gpu.put(np.ones((1, 1 << 18), np.float32))
    occupy(gpu, 2)
    futures = [gpu.futures.gather_reduce(row, [[0]]) for _ in range(100)]
    assert all(future.cancel() for future in futures)
    eventually(lambda: metric(gpu, "jobs_total", operation="gather_reduce") == 100)
    assert metric(gpu, "jobs_total", status="CANCELLED") == 100


@pytest.fixture
def interruptible():
    """A shell starts background jobs with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_an_interrupt_cancels_a_blocking_call_and_the_next_one_works(start, interruptible):
    gpu = start("--streams=1")
    occupy(gpu, 1.5)
    threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        gpu.sleep(10)
    assert gpu.noop() is None
    assert metric(gpu, "jobs_total", status="CANCELLED") == 1


def test_a_large_argument_waits_for_a_running_jobs_memory(start):
    gpu = start("--device_memory_mib=16")
    job = kw.Job()
    job.gather_reduce(np.ones((1, 1024), np.float32), np.zeros((2500, 1), np.int32))
    running = gpu.futures.run(job, job.sleep(0.5))
    eventually(lambda: gpu.info().running_jobs == 1)
    assert gpu.gather_reduce(np.ones((1 << 21, 1), np.float32), [[0]]).tolist() == [[1]]
    assert running.result() >= 0.5


def test_a_job_cancelled_while_it_runs_keeps_nothing(start):
    gpu = start()
    future = gpu.futures.sleep(0.5, keep=True)
    eventually(lambda: gpu.info().running_jobs == 1)
    assert future.cancel()
    assert concurrent.futures.wait([future], timeout=0).done
    gpu.synchronize()
    assert used_bytes(gpu) == 0


def test_a_timeout_holds_when_the_server_never_answers(start):
    gpu = start()
    gpu.futures.noop().result()
    gpu.server.process.send_signal(signal.SIGSTOP)
    os.waitpid(gpu.server.process.pid, os.WUNTRACED)
    try:
        with pytest.raises(kw.DeadlineExceeded):
            gpu.noop(timeout=0.05)
        assert isinstance(gpu.futures.noop(timeout=0.05).exception(30), kw.DeadlineExceeded)
    finally:
        gpu.server.process.send_signal(signal.SIGCONT)


def test_a_full_queue_refuses_and_says_to_retry(start):
    gpu = start("--streams=1", "--max_queued_jobs=2")
    occupy(gpu, 1)
    waiting = [gpu.futures.noop() for _ in range(2)]
    eventually(lambda: metric(gpu, "queued_jobs") == 2)
    for timeout in (None, 10):
        with pytest.raises(kw.ResourceExhausted, match="--max_queued_jobs") as raised:
            gpu.noop(timeout=timeout)
        assert raised.value.retryable
    assert [future.result() for future in waiting] == [None, None]


def test_jobs_that_fit_only_one_at_a_time_all_run(start):
    gpu = start("--device_memory_mib=16")
    job = kw.Job()
    large = job.gather_reduce(np.ones((1, 1024), np.float32), np.zeros((2500, 1), np.int32))
    job.sleep(0.02)
    small = job.gather_reduce(large, [[0, 2499]])
    futures = [gpu.futures.run(job, small) for _ in range(8)]
    assert all((future.result() == 2).all() for future in futures)

    blocker = gpu.put(np.zeros(8 << 20, np.uint8))
    with pytest.raises(kw.ResourceExhausted, match=r"needs 10\d{6} bytes .* 16777216") as raised:
        gpu.run(job, small)
    assert raised.value.retryable
    blocker.release()
    assert (gpu.run(job, small) == 2).all()


def test_a_stream_answers_everything_after_the_client_stops_writing(gpu):
    requests = [pb.RunStreamRequest(id=i, run=request(SLEEP % 0.01)) for i in range(6)]
    requests += [pb.RunStreamRequest(id=6), pb.RunStreamRequest(id=99, cancel=pb.Cancel())]
    replies = {reply.id: reply.error.code for reply in Stub(gpu).RunStream(iter(requests))}
    assert replies == dict.fromkeys(range(6), 0) | {6: grpc.StatusCode.INVALID_ARGUMENT.value[0]}


def test_a_stream_refuses_an_id_that_is_in_use(gpu):
    twice = [pb.RunStreamRequest(id=1, run=request(SLEEP % 0.5))] * 2
    code, details = refusal(Stub(gpu).RunStream, iter(twice))
    assert (code, details) == ("INVALID_ARGUMENT", "job 1 of this stream has not been answered yet")
    gpu.synchronize()


def test_a_client_that_never_reads_is_paused_and_others_go_on(start):
    gpu = start()
    job = request(
        'job { inputs { name: "x" tensor { dtype: DTYPE_UINT8 shape: 1 data: "a" }'
        ' view { shape: 2000000 strides: 0 } } outputs { name: "x" } }'
    )
    requests = queue.SimpleQueue()
    for i in range(500):
        requests.put(pb.RunStreamRequest(id=i, run=job))
    stub = Stub(gpu)
    deaf = stub.RunStream(iter(requests.get, None))
    eventually(lambda: metric(gpu, "jobs_total", operation="none") >= 30)
    for _ in range(50):
        assert gpu.gather_reduce(TABLE, [[1]]).tolist() == [[3, 4, 5]]
    gpu.synchronize()
    assert metric(gpu, "jobs_total", operation="none", status="OK") < 320
    deaf.cancel()
    requests.put(None)
    eventually(lambda: metric(gpu, "pool_used_bytes") == 0)


def test_closing_a_connection_ends_its_futures(start):
    gpu = start("--streams=1")
    occupy(gpu, 0.8)
    with kw.connect(gpu.server.address) as other:
        future = other.futures.sleep(10)
        eventually(lambda: gpu.info().queued_jobs == 1)
    assert isinstance(future.exception(30), kw.Cancelled)
    eventually(lambda: gpu.info().queued_jobs == 0)


def test_asyncio_runs_jobs_side_by_side_and_cancels_them_with_their_tasks(start):
    blocking = start("--streams=1")
    table = np.random.default_rng(0).random((3, 1 << 19), np.float32)

    async def main():
        async with await kw.aio.connect(blocking.server.address) as gpu:
            resident = await gpu.put(table)
            sources = resident, table, resident
            rows = await asyncio.gather(*(gpu.gather_reduce(sources[i], [[i]]) for i in range(3)))
            np.testing.assert_array_equal(np.concatenate(rows), table)
            np.testing.assert_array_equal(await gpu.get(resident[1]), table[1])
            with pytest.raises(kw.InvalidArgument):
                await gpu.sleep(-1)
            await gpu.noop()
            assert gpu.last_timing.steps[0].operation == "noop"

            occupy(blocking, 0.5)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(gpu.sleep(10), 0.05)
            await gpu.synchronize()

    asyncio.run(main())
    assert metric(blocking, "jobs_total", operation="sleep", status="CANCELLED") == 1


def test_asyncio_synchronize_waits_for_a_call_that_is_still_uploading(gpu):
    async def main():
        connection, may_go_on = kw.aio.Connection(gpu), threading.Event()
        call = connection.noop(np.ones(1 << 20), progress=lambda *_: may_go_on.wait(60))
        task = asyncio.create_task(call)
        await asyncio.sleep(0)
        with pytest.raises(kw.DeadlineExceeded):
            await connection.synchronize(timeout=0.2)
        may_go_on.set()
        await connection.synchronize()
        assert await task is None

    asyncio.run(main())


def test_sleep_synchronize_and_marks_report_the_time_that_passed(gpu):
    assert gpu.noop(TABLE) is None
    gpu.mark("start")
    assert gpu.sleep(0.05) >= 0.05
    gpu.mark("middle")
    future = gpu.futures.sleep(0.3)
    assert gpu.synchronize() > 0
    assert future.done()
    gpu.mark("end")
    assert gpu.elapsed("start", "middle") >= 0.05
    assert gpu.elapsed("middle", "end") >= 0.3
    assert gpu.elapsed("end", "start") <= -0.35
    with pytest.raises(kw.NotFound, match="no mark named 'later'"):
        gpu.elapsed("start", "later")


def test_synchronize_waits_for_other_clients_too(start):
    gpu = start()
    occupy(gpu, 0.5)
    with kw.connect(gpu.server.address) as other:
        other.synchronize()
        assert other.info().running_jobs == 0


@pytest.mark.parametrize("cold_cache", [False, True])
def test_benchmark_returns_each_repeats_time(gpu, cold_cache):
    times = gpu.benchmark(gpu.sleep, 0.002, repeats=3 if cold_cache else 40, cold_cache=cold_cache)
    assert len(times.seconds) == (3 if cold_cache else 40)
    assert 0.0019 <= times.min <= times.median <= times.max
    with pytest.raises(kw.InvalidArgument, match="repeats is 0"):
        gpu.benchmark(gpu.noop, repeats=0)
    with pytest.raises(kw.InvalidArgument, match="sleeps for 310 seconds in all"):
        gpu.benchmark(gpu.sleep, 10)
