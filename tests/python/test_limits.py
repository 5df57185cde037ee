"""Sizes, counts and depths: past each limit the refusal names it, and costs the server little."""

import grpc
import numpy as np
import pytest

import kernelwire as kw
from kernelwire.v1 import service_pb2 as pb
from support import Stub, metric, process_status, refusal, request

MIB = 1 << 20
SERVICE = pb.DESCRIPTOR.services_by_name["KernelwireService"]


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def lists_in(message, path=(), seen=()):
    """Yield the path of fields to every repeated field, in each type that `message` can hold."""
    for each in message.fields:
        if each.is_repeated:
            yield *path, each
        if each.message_type is not None and each.message_type not in seen:
            yield from lists_in(each.message_type, (*path, each), (*seen, message))


def with_long_list(path, count):
    """Return a message in which the list at `path` has about `count` empty or zero items."""
    *outer, last = path
    packed = last.type not in (last.TYPE_MESSAGE, last.TYPE_STRING, last.TYPE_BYTES)
    message = field(last.number, bytes(16 * count)) if packed else field(last.number, b"") * count
    for each in reversed(outer):
        message = field(each.number, message)
    return message


def send(stub, method, message):
    return refusal(
        getattr(stub, method.name), iter([message]) if method.client_streaming else message
    )


def test_every_list_of_every_request_has_a_limit(serve):
    stub, tried = Stub(serve("--max_message_fields=1000")), 0
    for method in SERVICE.methods:
        # The last has a field that the server does not know, over and over.
        messages = [with_long_list(path, 1001) for path in lists_in(method.input_type)]
        for message in [*messages, field(15, b"") * 1001]:
            code, details = send(stub, method, message)
            if code != "UNIMPLEMENTED":
                assert code == "RESOURCE_EXHAUSTED", (method.name, message[:12])
                assert "1000 fields, which is the limit (--max_message_fields)" in details
                tried += 1
    assert tried > 50


def test_a_request_of_countless_empty_steps_is_refused_before_it_is_parsed(serve):
    server = serve()
    before = process_status(server, "VmHWM")
    code, details = refusal(Stub(server).Run, field(1, field(2, b"") * (16 * MIB)))
    assert (code, "--max_message_fields" in details) == ("RESOURCE_EXHAUSTED", True)
    # Parsed, these 32 MiB would take over a gibibyte.
    assert process_status(server, "VmHWM") - before < 100 << 10


@pytest.mark.parametrize("padding", [0, 4 * MIB])
def test_a_request_nested_too_deeply_is_refused(serve, padding):
    step = b""
    for _ in range(1000):
        step = field(145, field(2, step))
    message = field(15, bytes(padding)) + field(1, field(2, step))
    assert refusal(Stub(serve()).Run, message) == (
        "INVALID_ARGUMENT",
        "the message is not a valid kernelwire.v1.RunRequest",
    )


@pytest.mark.parametrize("items", ["inputs", "steps", "outputs"])
def test_a_job_may_have_as_many_items_as_its_flag_says(serve, items):
    stub = Stub(serve("--max_job_items=10"))

    def job(**counts):
        count = dict.fromkeys(("inputs", "steps", "outputs"), 10) | counts
        parts = [
            f'inputs {{ name: "x{i}" tensor {{ dtype: 2 shape: 0 }} }}'
            for i in range(count["inputs"])
        ]
        parts += [f'steps {{ outputs: "t{i}" mark {{}} }}' for i in range(count["steps"])]
        parts += [f'outputs {{ name: "{"xt"[i % 2]}{i // 2}" }}' for i in range(count["outputs"])]
        return request(f"job {{ {' '.join(parts)} }}")

    assert len(stub.Run(job()).results) == 10
    code, details = refusal(stub.Run, job(**{items: 11}))
    assert code == "RESOURCE_EXHAUSTED"
    assert details.endswith(f"there are 11 {items}, but the limit is 10 (--max_job_items)")


def test_a_request_over_the_message_limit_is_refused_and_the_next_one_works(serve):
    stub = Stub(serve("--max_message_mib=4"))
    code, details = refusal(stub.Run, field(15, bytes(4 * MIB)))
    assert code == "RESOURCE_EXHAUSTED"
    assert "--max_message_mib" in details
    assert stub.Run(field(15, bytes(4 * MIB - 5))).timing.device


def test_a_large_plan_takes_the_place_of_many_in_the_cache(start):
    gpu = start("--plan_cache_entries=4")
    if gpu.info().backend != "cpu":
        pytest.skip("so large a kernel takes long to compile")
    x = np.ones((1, 1, 1), np.float32)
    large = kw.SegmentedPolynomial(1, 1, [((0, 1), [((0, 0), 1.0)] * 30_000)])
    gpu.noop()
    assert gpu.segmented_polynomial(large, [x], [(x.shape, x.dtype)])[0] == 30_000
    gpu.noop()
    assert metric(gpu, "cache_misses_total", cache="plan") == 3


def test_a_compressed_request_is_refused(serve):
    stub = Stub(serve())
    bomb = stub.Run.future(field(15, bytes(MIB)), compression=grpc.Compression.Gzip)
    assert bomb.code() == grpc.StatusCode.UNIMPLEMENTED


@pytest.mark.parametrize("size", [4 * MIB - 1, 4 * MIB + 1, 64 * MIB])
def test_a_result_of_any_size_comes_back_whole_with_default_settings(gpu, size):
    array = np.frombuffer(np.random.default_rng(size).bytes(size), np.uint8)
    assert np.array_equal(gpu.put(array).numpy(), array)
    row = gpu.gather_reduce(np.full((1, 1), 7, np.float16), np.zeros((-(-size // 2), 1), np.int32))
    assert row.nbytes >= size
    assert (row == 7).all()


@pytest.mark.large
def test_a_tensor_over_4_gib_comes_back_whole_with_default_settings(start):
    gpu, size = start(), (4 << 30) + 3
    if gpu.info().device_memory_bytes < size:
        pytest.skip("the device is too small")
    # Pages that are never written take no memory here.
    array, marked = np.zeros(size, np.uint8), np.array([0, 2**31 - 1, 2**31, 2**32, size - 1])
    array[marked] = [1, 2, 3, 4, 5]
    tensor, found = gpu.put(array), {}
    # In pieces, so that only the server holds it all.
    for begin in range(0, size, 16 * MIB):
        piece = tensor[begin : begin + 16 * MIB].numpy()
        if piece.any():
            found |= {begin + at: piece[at] for at in np.flatnonzero(piece).tolist()}
    assert found == dict(zip(marked.tolist(), [1, 2, 3, 4, 5], strict=True))


@pytest.mark.parametrize("as_program", [False, True])
def test_short_steps_with_large_descriptors_keep_to_the_cache_of_schedules(serve, as_program):
    server = serve()
    with kw.connect(server.address) as gpu:

        def harmonics(vectors):
            return gpu.spherical_harmonics([12] * 64, vectors, normalize=False)

        call = gpu.program(harmonics, dynamic=["vectors"]) if as_program else harmonics
        call(np.zeros((2, 3), np.float32))
        before = process_status(server, "VmRSS")
        # Each size's schedule takes over 1.5 MiB.
        for rows in range(4, 124):
            call(np.zeros((rows, 3), np.float32))
        assert process_status(server, "VmRSS") - before < 100 << 10
