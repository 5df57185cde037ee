"""Bulk transfers and shared memory."""

import contextlib
import itertools
import os
import queue
import socket
import threading

import numpy as np
import pytest

import kernelwire as kw
from kernelwire import _shared, _slices
from kernelwire.v1 import service_pb2 as pb
from kernelwire.v1.tensor_pb2 import DTYPE_UINT8
from support import Stub, eventually, metric, process_status, refusal, used_bytes

MIB = 1 << 20
SHARING = "--shared_memory_mib=256"


def random_bytes(size):
    return np.frombuffer(np.random.default_rng(size).bytes(size), np.uint8)


def create(stub, size):
    return stub.CreateTensor(pb.CreateTensorRequest(dtype=DTYPE_UINT8, shape=[size])).tensor.handle


def write(stub, handle, *pieces):
    slices = (pb.WriteTensorRequest(handle=handle, offset=at, data=data) for at, data in pieces)
    return stub.WriteTensor(slices).complete


def read(stub, handle, **fields):
    return b"".join(
        each.data for each in stub.ReadTensor(pb.ReadTensorRequest(handle=handle, **fields))
    )


@pytest.mark.parametrize(
    "flags", [[], [SHARING], ["--host_memory_mib=0"], ["--shared_memory_mib=1"]]
)
def test_every_size_goes_there_and_back_with_progress(start, flags):
    gpu = start(*flags)
    for size in [MIB, MIB + 1, 4 * MIB - 1, 4 * MIB + 1, 37 * MIB + 3]:
        array, up, down = random_bytes(size), [], []
        tensor = gpu.put(array, progress=lambda *report, up=up: up.append(report))
        fetched = tensor.numpy(progress=lambda *report, down=down: down.append(report))
        assert np.array_equal(fetched, array)
        assert np.array_equal(tensor[5:-3].numpy(), array[5:-3])
        for reports in (up, down):
            assert reports == sorted(reports)
            assert reports[-1] == (size, size)
    eventually(lambda: metric(gpu, "pool_used_bytes", pool="host") == 0)


def test_large_arguments_and_results_leave_nothing_behind(start):
    gpu = start()
    table = np.random.default_rng(0).random((2, 16 * MIB), np.float32)
    totals = set()
    out = gpu.gather_reduce(table, [[1]], progress=lambda done, total: totals.add(total))
    assert np.array_equal(out, table[1:])
    assert totals == {128 * MIB, 64 * MIB}
    assert used_bytes(gpu) == 0


@pytest.mark.parametrize("flags", [[], [SHARING]])
def test_an_upload_that_its_caller_interrupts_leaves_nothing(start, flags):
    gpu = start(*flags)

    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gpu.put(np.zeros(128 * MIB, np.uint8), progress=interrupt)
    eventually(lambda: used_bytes(gpu) == 0)


def test_an_upload_that_is_cut_off_leaves_nothing(start):
    gpu = start()
    stub = Stub(gpu)
    slices = queue.SimpleQueue()
    slices.put(pb.WriteTensorRequest(handle=create(stub, 8), data=b"half"))
    call = stub.WriteTensor.future(iter(slices.get, None))
    eventually(lambda: metric(gpu, "transferred_bytes_total", direction="upload") == 4)
    assert not call.done()
    stub.channel.close()
    slices.put(None)
    eventually(lambda: used_bytes(gpu) == 0)


def test_refused_ranges_harm_nothing_and_a_partial_tensor_cannot_be_read(gpu):
    stub = Stub(gpu)
    handle = create(stub, 8)
    assert not write(stub, handle, (6, b"gh"), (2, b"cd"))
    assert refusal(read, stub, handle) == ("NOT_FOUND", "the tensor is only partly written")
    for offset, data, cause in [
        (1, b"XX", "overlap"),
        (3, b"X", "overlap"),
        (7, b"XX", "outside"),
        (-1, b"X", "outside"),
        (2**63 - 1, b"XX", "outside"),
    ]:
        code, details = refusal(write, stub, handle, (offset, data))
        assert code == "INVALID_ARGUMENT"
        assert cause in details
    malformed = pb.WriteTensorRequest(handle=handle, data=b"XX").SerializeToString()[:-1]
    assert refusal(stub.WriteTensor, iter([malformed]))[0] == "INVALID_ARGUMENT"

    assert write(stub, handle, (0, b"ab"), (4, b"ef"))
    assert "is complete" in refusal(write, stub, handle, (0, b"X"))[1]
    assert read(stub, handle) == b"abcdefgh"
    assert read(stub, handle, offset=3, length=2) == b"de"
    assert read(stub, handle, offset=8) == b""
    for offset, length in [(9, None), (-1, None), (0, 9), (1, -1), (2**63 - 1, 2**63 - 1)]:
        outside = pb.ReadTensorRequest(handle=handle, offset=offset, length=length)
        assert refusal(stub.ReadTensor, outside)[0] == "INVALID_ARGUMENT"
    stub.Release(pb.ReleaseRequest(handles=[handle, "unknown"]))
    assert refusal(read, stub, handle)[0] == "NOT_FOUND"


@pytest.mark.parametrize(
    ("shape", "code"),
    [
        ([1 << 20, 1 << 20], "RESOURCE_EXHAUSTED"),
        ([1 << 32] * 2, "INVALID_ARGUMENT"),
        ([-1], "INVALID_ARGUMENT"),
    ],
)
def test_an_impossible_tensor_is_refused(gpu, shape, code):
    wanted = pb.CreateTensorRequest(dtype=DTYPE_UINT8, shape=shape)
    assert refusal(Stub(gpu).CreateTensor, wanted)[0] == code


@pytest.mark.parametrize("size", [0, 1, 127, 128, 20_000])
def test_the_clients_codec_agrees_with_the_generated_one(size):
    data = random_bytes(size)
    encoder, pieces = _slices.WriteEncoder("h"), [data, data[1:], data[::-1], data[2:], data]
    messages = [encoder.encode(i << 40, piece) for i, piece in enumerate(pieces)]
    assert list(map(pb.WriteTensorRequest.FromString, messages)) == [
        pb.WriteTensorRequest(handle="h", offset=i << 40, data=piece.tobytes())
        for i, piece in enumerate(pieces)
    ]
    message = pb.ReadTensorResponse(offset=1 << 40, data=data.tobytes()).SerializeToString()
    offset, decoded = _slices.decode_read(b"\x48\x01\x52\x02hi\x5d...." + message)
    assert (offset, decoded.tobytes()) == (1 << 40, data.tobytes())
    with pytest.raises(kw.Internal, match="malformed"):
        _slices.decode_read(message[:-1])


@contextlib.contextmanager
def round_robin(addresses):
    """A load balancer on loopback that sends each new connection to the next server."""

    def pump(source, target):
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 20):
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def accept():
        with contextlib.suppress(OSError):
            for address in itertools.cycle(addresses):
                client, _ = listener.accept()
                server = socket.create_connection(address.rsplit(":", 1))
                for ends in [(client, server), (server, client)]:
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


def test_bulk_connections_that_reach_another_replica_are_not_used(start):
    home, other = start(), start()
    array = random_bytes(24 * MIB)
    with (
        round_robin([home.server.address, other.server.address]) as address,
        kw.connect(address) as gpu,
    ):
        assert np.array_equal(gpu.put(array).numpy(), array)
    assert metric(home, "transferred_bytes_total") == 2 * array.size
    assert metric(other, "transferred_bytes_total") == 0


def test_a_shared_array_is_an_argument_and_a_destination_and_is_released(start):
    gpu = start(SHARING)
    table, out = gpu.shared_empty((3, MIB)), gpu.shared_empty((2, MIB))
    table[:] = np.random.default_rng(0).random(table.shape)
    assert metric(gpu, "pool_used_bytes", pool="shared") == 32 * MIB
    gpu.gather_reduce(table[1:], [[1]], keep=True)[0].numpy(out=out[1])
    assert np.array_equal(out[1], table[2])
    assert metric(gpu, "pool_used_bytes", pool="shared") == 32 * MIB, "no staging was needed"
    del table, out
    eventually(lambda: metric(gpu, "pool_used_bytes", pool="shared") == 0)
    with pytest.raises(kw.ResourceExhausted, match="--shared_memory_mib"):
        gpu.shared_empty(257 * MIB, np.uint8)


def test_shared_memory_is_off_unless_asked_for(start):
    gpu = start()
    assert refusal(Stub(gpu).CreateRegion, pb.CreateRegionRequest(bytes=1))[0] == "UNIMPLEMENTED"
    assert gpu.shared_empty(4).base is None


def test_a_client_that_sees_another_file_at_the_regions_path_uses_slices(start, monkeypatch):
    gpu = start(SHARING)
    monkeypatch.setattr(_shared.os, "readlink", lambda path: "/another/file")
    array = random_bytes(5 * MIB)
    assert np.array_equal(gpu.put(array).numpy(), array)
    eventually(lambda: metric(gpu, "pool_used_bytes", pool="shared") == 0)


def test_a_region_cannot_be_forged_overrun_or_resized(start):
    stub = Stub(start(SHARING))
    region = stub.CreateRegion(pb.CreateRegionRequest(bytes=4096))
    handle = create(stub, 4)

    def write_shared(name, offset, length):
        place = pb.SharedRange(region=name, offset=offset, length=length)
        return stub.WriteTensor(iter([pb.WriteTensorRequest(handle=handle, shared=place)]))

    for name in [region.path, handle, ""]:
        assert refusal(write_shared, name, 0, 4)[0] == "NOT_FOUND"
    for offset, length in [(4093, 4), (-1, 4), (0, -1), (2**63 - 1, 4)]:
        assert "outside the region" in refusal(write_shared, region.handle, offset, length)[1]
    with open(region.path, "r+b", buffering=0) as file:
        with pytest.raises(PermissionError):
            os.ftruncate(file.fileno(), 0)
        file.seek(4092)
        file.write(b"last")
    assert write_shared(region.handle, 4092, 4).complete
    assert read(stub, handle) == b"last"
    short = pb.SharedRange(region=region.handle, offset=4094, length=2)
    details = refusal(stub.ReadTensor, pb.ReadTensorRequest(handle=handle, shared=short))[1]
    assert details == "the shared range has 2 bytes, but the read has 4"


@pytest.mark.large
def test_moving_over_4_gib_takes_little_of_the_servers_host_memory(start):
    gpu = start()
    if gpu.info().backend == "cpu":
        pytest.skip("the CPU back end keeps tensors in host memory")

    array = np.arange(2**29 + 1)
    before = process_status(gpu.server, "VmRSS")
    # Each client's slices arrive on other threads, and what those free must not add up.
    for _ in range(3):
        with kw.connect(gpu.server.address) as client:
            assert np.array_equal(client.put(array).numpy(), array)
        grown = process_status(gpu.server, "VmHWM") - before
        print(f"the server's host memory grew by {grown >> 10} MiB")
        assert grown < 512 << 10


def test_the_cpu_back_end_gives_freed_memory_back_to_the_system(serve):
    server = serve()
    with kw.connect(server.address) as gpu:
        before = process_status(server, "VmRSS")
        small = [gpu.broadcast_to(np.uint8(1), (16 * MIB,), keep=True) for _ in range(16)]
        del small
        assert used_bytes(gpu) == 0
        tensor = gpu.broadcast_to(np.uint8(1), (256 * MIB,), keep=True)
        assert 250 << 10 < process_status(server, "VmRSS") - before < 288 << 10
        del tensor
        eventually(lambda: process_status(server, "VmRSS") - before < 32 << 10)
