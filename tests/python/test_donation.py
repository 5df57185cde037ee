"""Updating resident tensors in place."""

import asyncio

import numpy as np
import pytest

import kernelwire as kw
from support import TABLE, Stub, eventually, occupy, refusal, request, used_bytes


def written(rows, value):
    table = TABLE.copy()
    table[rows] = value
    return table


def test_rows_are_written_to_a_copy_unless_the_table_is_donated(gpu):
    table, rows = gpu.put(TABLE), np.arange(9).reshape(3, 3)
    np.testing.assert_array_equal(
        gpu.write_rows(table, [1, -1, 1], rows), written([1, -1, 1], rows)
    )
    np.testing.assert_array_equal(table.numpy(), TABLE)
    new = gpu.write_rows(kw.donate(table), 2, 7)
    np.testing.assert_array_equal(new.numpy(), written(2, 7))
    with pytest.raises(kw.NotFound, match="donated"):
        table.numpy()
    np.testing.assert_array_equal(
        gpu.write_rows(kw.donate(new), [0], 7, keep=False), written([0, 2], 7)
    )


def test_the_last_of_many_equal_indices_wins_whole(gpu):
    rows = np.repeat(np.arange(5000.0)[:, None], 67, axis=1)
    result = gpu.write_rows(np.zeros((2, 67)), np.arange(5000) % 2, rows)
    np.testing.assert_array_equal(result, rows[-2:])


def test_a_donated_table_needs_no_second_copy(start):
    gpu = start("--device_memory_mib=128")
    cache = gpu.zeros((80, 2**18), np.float32, keep=True)
    with pytest.raises(kw.ResourceExhausted):
        gpu.write_rows(cache, [0], 1, keep=True)

    @gpu.program
    def append(cache, position, row):
        before = cache[:, 0].sum()
        cache = gpu.write_rows(gpu.write_rows(cache, position, row), -1, row)
        return cache, before, cache[:, 0].sum()

    used = used_bytes(gpu)
    for position in range(3):
        cache, before, after = append(kw.donate(cache), np.array([position]), 1.0)
        assert (before.item(), after.item()) == (position + (position > 0), position + 2)
    del before, after
    assert used_bytes(gpu) == used


def test_a_view_or_a_later_reader_keeps_the_old_values(gpu):
    table = gpu.put(TABLE)
    view = table[1]
    new = gpu.write_rows(kw.donate(table), [1], -1)
    np.testing.assert_array_equal(view.numpy(), TABLE[1])
    changed, old = gpu.program(lambda t: (gpu.write_rows(t, [0], -1), t + 0))(kw.donate(new))
    np.testing.assert_array_equal(changed.numpy(), written([0, 1], -1))
    np.testing.assert_array_equal(old.numpy(), written([1], -1))
    swapped = gpu.program(lambda t: gpu.write_rows(t, [0, 1, 2, 3], t[::-1]))(
        kw.donate(gpu.put(TABLE))
    )
    np.testing.assert_array_equal(swapped.numpy(), TABLE[::-1])
    table = gpu.put(TABLE)
    both = gpu.program(lambda t, u: gpu.write_rows(t, [0], 0) + u)(kw.donate(table), table)
    np.testing.assert_array_equal(both.numpy(), written([0], 0) + TABLE)


def test_a_donation_waits_for_earlier_readers(start):
    gpu = start("--streams=1")
    table = gpu.put(TABLE)
    occupy(gpu, 0.5)
    reader = gpu.futures.sum(table)
    writer = gpu.futures.write_rows(kw.donate(table), [0, 1, 2, 3], 0, priority=9)
    late = gpu.futures.sum(table)
    assert reader.result() == TABLE.sum()
    assert not writer.result().numpy().any()
    assert isinstance(late.exception(), kw.NotFound)


def test_a_blocking_donation_does_not_overtake_futures(gpu):
    table = gpu.put(TABLE)
    readers = [gpu.futures.sum(table) for _ in range(50)]
    gpu.write_rows(kw.donate(table), [0], 9)
    assert {reader.result() for reader in readers} == {TABLE.sum()}


def test_a_tasks_donation_does_not_overtake_one_that_is_still_uploading(gpu):
    ones = np.ones((2000, 1000))

    async def main():
        tasks = kw.aio.Connection(gpu)
        table = await tasks.put(np.zeros_like(ones))
        return await asyncio.gather(
            tasks.add(table, ones), tasks.write_rows(kw.donate(table), [0], ones[:1])
        )

    read, written = asyncio.run(main())
    np.testing.assert_array_equal(read, ones)
    assert np.asarray(written).sum() == 1000


def test_a_job_that_never_starts_leaves_the_tensor_intact(start):
    gpu = start("--streams=1")
    table = gpu.put(TABLE)
    with pytest.raises(kw.InvalidArgument, match="does not broadcast"):
        gpu.write_rows(kw.donate(table), [0], np.zeros(5))
    occupy(gpu, 1)
    reader = gpu.futures.sum(table)
    with pytest.raises(kw.DeadlineExceeded):
        gpu.futures.write_rows(kw.donate(table), [0], 0, timeout=0.05).result()
    eventually(lambda: gpu.info().queued_jobs <= 1)
    # The reader from before that attempt holds this one up too.
    new = gpu.futures.write_rows(kw.donate(table), [1], 0, priority=9).result()
    assert reader.result() == TABLE.sum()
    np.testing.assert_array_equal(new.numpy(), written([1], 0))


def test_a_later_failure_releases_the_tensor_and_says_so(start):
    gpu = start()
    table = gpu.put(TABLE)
    with pytest.raises(
        kw.InvalidArgument, match=r"is 4, but table has 4 rows; .* donated is released"
    ):
        gpu.write_rows(kw.donate(table), [0, 4], 0)
    with pytest.raises(kw.NotFound):
        table.numpy()
    assert used_bytes(gpu) == 0


def test_what_was_derived_from_a_donated_tensor_is_forgotten(gpu):
    points, modes = gpu.put(np.zeros((1, 1))), np.array([0, 0, 1j])
    assert gpu.nufft2(points, modes) == pytest.approx(1j, abs=1e-5)
    points = gpu.write_rows(kw.donate(points), [0], np.pi)
    assert gpu.nufft2(points, modes) == pytest.approx(-1j, abs=1e-5)


def test_jobs_that_each_read_what_the_other_donates_do_not_wait_for_each_other(gpu):
    stub = Stub(gpu)
    for _ in range(15):
        tensors = gpu.put(TABLE), gpu.put(TABLE)
        jobs = []
        for read, donated in tensors, tensors[::-1]:
            jobs.append(job := request("timeout_seconds: 30"))
            # Many reads leave the other job time to come between the first and the donation.
            for i in range(3000):
                job.job.inputs.add(name=str(i), handle=read.handle)
            job.job.inputs.add(name="donated", handle=donated.handle, donate=True)
        codes = sorted(call.code().name for call in [stub.Run.future(job) for job in jobs])
        assert codes == ["NOT_FOUND", "OK"]


def test_a_nest_of_tensors_can_be_donated(gpu):
    parameters = {"w": gpu.put(TABLE), "b": [gpu.put(TABLE[0])]}
    new = gpu.program(lambda p: p["w"] + p["b"][0])(kw.donate(parameters))
    np.testing.assert_array_equal(new.numpy(), TABLE + TABLE[0])
    assert "released" in repr(parameters["b"][0])


def test_bad_donations_are_refused(gpu):
    with pytest.raises(kw.InvalidArgument, match="only a RemoteTensor"):
        kw.donate(TABLE)
    table = gpu.put(TABLE)
    plain, donated = (f'handle: "{table.handle}" donate: {each}' for each in ("false", "true"))
    for first, second in (plain, donated), (donated, plain), (donated, donated):
        job = request(f'job {{inputs {{name: "a" {first}}} inputs {{name: "b" {second}}}}}')
        assert "donate" in refusal(Stub(gpu).Run, job)[1]
    np.testing.assert_array_equal(table.numpy(), TABLE)
