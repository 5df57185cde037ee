"""Resident tensors, their views and their lifetimes."""

import pickle
import time

import numpy as np
import pytest
import torch

import kernelwire as kw
from support import TABLE, eventually, used_bytes

DTYPES = [*"?bhiqBHIQefdFD", kw.bfloat16]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_comes_back_unchanged_whole_and_transposed(gpu, dtype):
    array = np.random.default_rng(0).integers(0, 3, (3, 5)).astype(dtype)
    tensor = gpu.put(array)
    assert (tensor.shape, tensor.dtype, tensor.nbytes) == (array.shape, array.dtype, array.nbytes)
    assert tensor.numpy().tobytes() == array.tobytes()
    assert tensor.T.numpy().tobytes() == array.T.tobytes()


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,), (1,) * 16])
def test_scalars_and_empty_tensors_keep_their_shape(gpu, shape):
    array = np.full(shape, 7.0)
    np.testing.assert_array_equal(gpu.put(array).numpy(), array, strict=True)


@pytest.mark.parametrize("rows", [4, 200_000])
@pytest.mark.parametrize(
    "saved",
    [
        np.asfortranarray,
        lambda table: table.astype(">f4"),
        lambda table: np.repeat(table, 2, axis=1)[:, ::2],
        lambda table: np.ascontiguousarray(table[::-1])[::-1],
        lambda table: np.frombuffer(b"." + table.tobytes(), np.float32, offset=1).reshape(-1, 3),
        lambda table: torch.tensor(table),
        memoryview,
    ],
)
def test_arrays_as_users_hold_them_give_the_same_result(gpu, saved, rows):
    table = np.arange(rows * 3, dtype=np.float32).reshape(rows, 3)
    np.testing.assert_array_equal(gpu.gather_reduce(saved(table), [[rows - 1]]), table[-1:])


def test_a_memory_mapped_file_is_read_in_place(gpu, tmp_path):
    np.save(tmp_path / "table.npy", np.asfortranarray(TABLE))
    mapped = np.load(tmp_path / "table.npy", mmap_mode="r")
    np.testing.assert_array_equal(gpu.put(mapped).numpy(), TABLE)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([[1, 2], [3]], "NumPy cannot view a list"),
        (["a"], "dtype <U1 is not one of"),
        ({"a": 1}, "but this is a dict"),
        ([None], "dtype object is not one of"),
        (np.ma.masked_less(TABLE, 2), "would lose its mask"),
        (torch.ones(2, requires_grad=True), "NumPy cannot view a Tensor: .*detach"),
        (np.zeros((1,) * 17), "the rank is 17, but the limit is 16"),
    ],
)
def test_what_is_not_an_array_is_refused_with_the_cause(gpu, value, message):
    with pytest.raises(kw.InvalidArgument, match=message):
        gpu.put(value)


def test_random_views_equal_numpys(gpu):
    rng = np.random.default_rng(1)
    for dtype in [np.uint8, np.float16, np.float32, np.complex128] * 15:
        array = rng.integers(0, 200, (4, 6, 16)).astype(dtype)
        tensor = gpu.put(array)
        for _ in range(3):
            axes = rng.permutation(array.ndim).tolist() if rng.random() < 0.4 else range(array.ndim)
            array, tensor = array.transpose(axes), tensor.transpose(axes)
            keys = [slice(None), slice(2, None), slice(None, None, -1), slice(1, -1, 2), None]
            key = (keys[rng.integers(5)], ..., keys[rng.integers(5)])
            array, tensor = array[key], tensor[key]
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
        np.testing.assert_array_equal(tensor.reshape(-1).numpy(), array.reshape(-1), strict=True)


def test_bad_views_are_refused(gpu):
    tensor = gpu.put(TABLE)
    assert tensor[-1, 1].numpy() == 10
    for key in [4, -5, (0, 0, 0), ([0], None, [1]), True, (..., ...)]:
        with pytest.raises(IndexError):
            tensor[key]
    with pytest.raises(kw.InvalidArgument, match="not a permutation"):
        tensor.transpose(0, 0)
    with pytest.raises(kw.InvalidArgument, match="cannot be reshaped"):
        tensor.reshape(5, -1)
    with pytest.raises(kw.InvalidArgument, match=r"out is float64 \(4, 3\), but the tensor is"):
        tensor.numpy(out=np.empty((4, 3)))
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(tensor)


def test_memory_is_freed_with_the_last_view(start):
    gpu = start()
    tensor = gpu.put(TABLE)
    row = tensor[1]
    tensor.release()
    with pytest.raises(kw.NotFound, match="released"):
        gpu.gather_reduce(tensor, [[0]])
    assert row.numpy().tolist() == [3, 4, 5]
    del row
    assert used_bytes(gpu) == 0


def test_a_dropped_tensors_memory_is_there_for_the_next_call(start):
    gpu = start("--device_memory_mib=32")
    array = np.ones(20 << 20, np.uint8)
    for _ in range(5):
        assert gpu.put(array)[-1].numpy() == 1


def test_a_tensor_released_while_a_job_uses_it_gives_the_right_result(start):
    gpu = start()
    table = gpu.put(TABLE)
    future = gpu.futures.gather_reduce(table, [[3]])
    table.release()
    assert future.result().tolist() == [[9, 10, 11]]
    assert used_bytes(gpu) == 0


def test_another_servers_tensor_is_not_found(start):
    first, second = start(), start()
    with pytest.raises(kw.NotFound, match="from another server"):
        second.gather_reduce(first.put(TABLE), [[0]])


def test_closing_a_connection_releases_its_tensors(start):
    gpu = start()
    with kw.connect(gpu.server.address) as other:
        tensor = other.put(TABLE)
        assert used_bytes(gpu) > 0
    assert used_bytes(gpu) == 0
    with pytest.raises(kw.Cancelled, match="closed"):
        tensor.numpy()


@pytest.mark.usefixtures("brief_collections")
def test_a_live_client_keeps_its_tensors_and_a_dead_ones_expire(start):
    gpu = start("--lease_seconds=1.5")
    mine = gpu.put(TABLE)
    held = used_bytes(gpu)
    with kw.connect(gpu.server.address) as dying:
        abandoned = dying.put(TABLE)
        dying._client.servers.only.leases._held.remove(abandoned.handle)
    assert used_bytes(gpu) > held
    eventually(lambda: used_bytes(gpu) <= held)
    time.sleep(0.5)
    np.testing.assert_array_equal(mine.numpy(), TABLE)
