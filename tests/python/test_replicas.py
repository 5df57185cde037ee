"""Connections to several servers."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import os
import signal
import socket
import subprocess
import threading

import numpy as np
import pytest

import kernelwire as kw
from kernelwire import _servers
from nodes import Node
from support import TABLE, eventually, metric, occupy

NAME = "replicas.test"
LARGE = np.random.default_rng(0).random((2, 1 << 19), np.float32)


@pytest.fixture
def nodes():
    """Three servers with one port, as the pods behind a headless Service have."""
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(Node())
        addresses = (first.address.replace("127.0.0.2", f"127.0.0.{i}") for i in (3, 4))
        yield [first, *(stack.enter_context(Node(address=each)) for each in addresses)]


@pytest.fixture
def listed(nodes, monkeypatch):
    """The nodes that NAME resolves to, in a list that the test may change."""
    listed, system = list(nodes), socket.getaddrinfo

    def resolve(host, port, *arguments, **options):
        if host != NAME:
            return system(host, port, *arguments, **options)
        if not listed:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        hosts = [node.address.split(":")[0] for node in listed]
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (each, port)) for each in hosts]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return listed


def by_name(nodes, **options):
    return kw.connect(f"{NAME}:{nodes[0].address.split(':')[1]}", **options)


def by_addresses(nodes, **options):
    gpu = kw.connect([node.address for node in nodes], **options)
    eventually(lambda: len(gpu.replicas()) == len(nodes))
    return gpu


def home_of(gpu, nodes):
    instance = gpu.info().instance
    return next(node for node in nodes if node.info().instance == instance)


def jobs(nodes, **labels):
    return [metric(node, "jobs_total", status="OK", **labels) for node in nodes]


def test_three_replicas_share_the_load_evenly(nodes, listed):
    with by_name(nodes) as gpu:
        assert len(gpu.replicas()) == 3
        for _ in range(90):
            assert gpu.gather_reduce(TABLE, [[1]]).tolist() == [[3, 4, 5]]
        for _ in range(6):
            np.testing.assert_array_equal(gpu.gather_reduce(LARGE, [[1]]), LARGE[1:])
        assert jobs(nodes) == [32, 32, 32]

        for _ in range(120):
            gpu.futures.sleep(0.05)
        gpu.synchronize()
        shares = jobs(nodes, operation="sleep")
        print("120 futures were shared as", shares)
        assert sum(shares) == 120
        assert min(shares) >= 25
    assert [metric(node, "handles") for node in nodes] == [0, 0, 0]


def test_a_replica_that_another_client_keeps_busy_is_passed_over(nodes):
    with kw.connect(nodes[0].address) as other, by_addresses(nodes) as gpu:
        occupy(other, 10)
        gpu.replicas()
        for _ in range(10):
            gpu.noop()
        assert jobs(nodes, operation="noop") == [0, 5, 5]
        nodes[0].kill()


def test_a_stateless_job_that_one_replica_has_no_memory_for_goes_to_another(nodes):
    for node in nodes:
        node.kill()
        node.start("--device_memory_mib=16")
    table, indices = np.ones((1, 1024), np.float32), np.zeros((2500, 1), np.int32)
    with by_addresses(nodes) as gpu:
        blockers = [replica.put(np.zeros(8 << 20, np.uint8)) for replica in gpu.replicas()]
        with pytest.raises(kw.ResourceExhausted, match="--device_memory_mib"):
            gpu.gather_reduce(table, indices)
        assert [metric(node, "jobs_total") for node in nodes] == [1, 1, 1]
        blockers[0].release()
        for _ in range(3):
            assert gpu.gather_reduce(table, indices).all()


def test_tensors_kept_results_and_marks_stay_on_one_replica(nodes):
    with kw.connect(" , ".join(node.address for node in nodes)) as gpu:
        tensors = [gpu.put(TABLE), gpu.put(LARGE)]
        tensors += [gpu.gather_reduce(table, [[0], [1]], keep=True) for table in (TABLE, LARGE)]
        for tensor, table in zip(tensors, [TABLE, LARGE] * 2, strict=True):
            np.testing.assert_array_equal(gpu.gather_reduce(tensor, [[1]]), table[1:2])
        many = np.ones((1, 1 << 19), np.int32)
        assert gpu.gather_reduce(tensors[0], many, reduce="max").tolist() == [[3, 4, 5]]
        for name in "abc":
            gpu.mark(name)
        assert jobs([home_of(gpu, nodes)]) == [sum(jobs(nodes))] == [10]


def test_replicas_gives_a_connection_to_each_which_closes_with_the_whole(nodes):
    with by_addresses(nodes) as gpu:
        replicas = gpu.replicas()
        assert gpu.replicas() == replicas
        tables = [replica.put(TABLE * i) for i, replica in enumerate(replicas)]
        assert [metric(node, "handles") for node in nodes] == [1, 1, 1]
        for i, (replica, table) in enumerate(zip(replicas, tables, strict=True)):
            for connection in (replica, gpu):
                assert connection.gather_reduce(table, [[0]]).tolist() == [[0, i, 2 * i]]
        with pytest.raises(kw.NotFound, match="another server"):
            replicas[0].gather_reduce(tables[1], [[0]])
        assert len(replicas[0].replicas()) == 1
        assert len(asyncio.run(kw.aio.Connection(gpu).replicas())) == 3
    assert [metric(node, "handles") for node in nodes] == [0, 0, 0]
    with pytest.raises(kw.Cancelled):
        replicas[0].noop()
    (orphan,) = kw.connect(nodes[0].address).replicas()
    assert orphan.noop() is None


def test_a_name_is_followed_as_replicas_come_and_go(nodes, listed, monkeypatch):
    monkeypatch.setattr(_servers, "_RESOLVE_SECONDS", 0)
    listed[:] = nodes[:1]
    with by_name(nodes) as gpu:
        table = gpu.put(TABLE)
        listed[:] = nodes[1:]
        eventually(lambda: gpu.noop() is None and all(jobs(nodes[1:])))
        before = jobs(nodes[:1])
        listed.clear()
        assert len(gpu.replicas()) == 2, "a name that fails to resolve keeps its addresses"
        for _ in range(6):
            gpu.noop()
        assert jobs(nodes[:1]) == before
        assert gpu.gather_reduce(table, [[1]]).tolist() == [[3, 4, 5]]

        nodes[0].stop()
        with pytest.raises(kw.NotFound, match="another server"):
            gpu.gather_reduce(table, [[1]])
        np.testing.assert_array_equal(gpu.put(TABLE), TABLE)
    with pytest.raises(kw.Unavailable, match=f"cannot resolve {NAME}"):
        by_name(nodes)


def test_a_job_on_a_replica_that_falls_silent_and_leaves_its_name_moves(nodes, listed, monkeypatch):
    for name in ("_RESOLVE_SECONDS", "_FORGET_SECONDS"):
        monkeypatch.setattr(_servers, name, 0)
    listed[:] = nodes[:1]
    with by_name(nodes, retry_seconds=120) as gpu:
        monkeypatch.setattr(_servers, "_ANSWER_SECONDS", 1)
        nodes[0].server.process.send_signal(signal.SIGSTOP)
        os.waitpid(nodes[0].server.process.pid, os.WUNTRACED)
        future = gpu.futures.gather_reduce(TABLE, [[1]])
        listed[:] = nodes[1:]
        assert gpu.gather_reduce(TABLE, [[1]]).tolist() == future.result().tolist() == [[3, 4, 5]]


def test_a_draining_home_is_left_and_its_tensors_can_still_be_read(nodes):
    with by_addresses(nodes) as gpu:
        old, first = gpu.put(TABLE), home_of(gpu, nodes)
        gpu.futures.sleep(10, keep=True)
        eventually(lambda: gpu.info().running_jobs == 1)
        first.server.process.terminate()
        eventually(lambda: gpu.sleep(0, keep=True).handle[:8] != old.handle[:8])
        assert len(gpu.replicas()) == 2
        np.testing.assert_array_equal(old, TABLE)
        first.kill()
        first.start()
        with pytest.raises(kw.NotFound):
            old.numpy()
        eventually(lambda: len(gpu.replicas()) == 3)


def test_a_home_that_dies_is_replaced_and_its_programs_follow(nodes, monkeypatch):
    monkeypatch.setattr(_servers, "_HOME_PATIENCE_SECONDS", 0.5)
    with by_addresses(nodes) as gpu:
        old = gpu.put(TABLE)
        program = gpu.program(lambda indices: gpu.gather_reduce(TABLE, indices))
        assert program(np.array([[1]])).tolist() == [[3, 4, 5]]
        home_of(gpu, nodes).kill()
        assert program(np.array([[1]])).tolist() == [[3, 4, 5]]
        new = gpu.put(TABLE)
        assert new.handle[:8] != old.handle[:8]
        assert gpu.gather_reduce(new, [[1]]).tolist() == [[3, 4, 5]]


def test_a_job_that_two_replicas_died_of_is_kept_from_the_third(nodes):
    with by_addresses(nodes) as gpu:
        future, alive = gpu.futures.sleep(10), list(nodes)
        for _ in range(2):
            eventually(lambda: any(metric(node, "running_jobs") for node in alive))
            victim = next(node for node in alive if metric(node, "running_jobs"))
            victim.kill()
            alive.remove(victim)
        assert isinstance(future.exception(), kw.Unavailable)
        assert metric(alive[0], "running_jobs") == 0


def test_one_replica_is_enough_to_connect_and_none_is_an_error(nodes):
    addresses = [node.address for node in nodes]
    for node in nodes[:2]:
        node.kill()
    with kw.connect(addresses) as gpu:
        assert len(gpu.replicas()) == 1
        np.testing.assert_array_equal(gpu.put(TABLE), TABLE)
    with pytest.raises(kw.Unavailable, match=f"cannot connect to {addresses[0]}, {addresses[1]}"):
        kw.connect(addresses[:2])


@pytest.mark.parametrize("address", ["", [], "127.0.0.1", "127.0.0.1:x", "https://127.0.0.1:1"])
def test_a_wrong_address_is_named(address):
    with pytest.raises(kw.InvalidArgument, match="address"):
        kw.connect(address)


@contextlib.contextmanager
def python_load(nodes):
    stop = threading.Event()

    def work(call):
        for number in itertools.count():
            if stop.is_set():
                return number
            table = (LARGE if number % 10 == 0 else TABLE) + number
            assert np.array_equal(call(table, [[1]]), table[1:2])

    with (
        by_addresses(nodes, retry_seconds=60) as gpu,
        concurrent.futures.ThreadPoolExecutor(4) as threads,
    ):
        ways = [
            gpu.gather_reduce,
            lambda *arguments: gpu.gather_reduce(*arguments, timeout=120),
            lambda *arguments: gpu.futures.gather_reduce(*arguments).result(),
            lambda *arguments: asyncio.run(kw.aio.Connection(gpu).gather_reduce(*arguments)),
        ]
        workers = [threads.submit(work, way) for way in ways]
        try:
            yield
        finally:
            stop.set()
            print(sum(worker.result() for worker in workers), "jobs")


@contextlib.contextmanager
def cpp_load(nodes):
    command = ["kernelwire-client-driver", "load", ",".join(node.address for node in nodes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as cpp:
        yield
        output = cpp.communicate()[0]
    assert cpp.returncode == 0, output
    print(int(output), "jobs")


@pytest.mark.parametrize("load", [python_load, cpp_load])
@pytest.mark.parametrize("end", [Node.stop, Node.kill])
def test_a_rolling_restart_under_load_loses_no_stateless_job(nodes, load, end):
    with load(nodes):
        for node in nodes:
            eventually(lambda: min(jobs(nodes)) >= 20, 60)
            end(node)
            node.start()
        eventually(lambda: min(jobs(nodes)) >= 20, 60)
