"""Types 1 and 2 against the direct sum and FINUFFT."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelwire as kw
from problems import nufft
from problems.common import relative_error
from problems.nufft import direct_type1, direct_type2, random_values, uniform_points

FLOORS = {np.float32: 6, np.float64: 14}
SHAPES = [(51,), (20, 33), (11, 14, 9)]
each_precision = pytest.mark.parametrize("real", FLOORS)
each_dimension = pytest.mark.parametrize("n_modes", SHAPES, ids=["1d", "2d", "3d"])


def tolerances(real):
    return [float(f"1e-{digits}") for digits in range(1, FLOORS[real] + 1)]


def assert_both_types(gpu, points, n_modes, eps=(1e-6,), batch=(), **conventions):
    strengths = random_values((*batch, len(points)), points.dtype)
    modes = random_values((*batch, *n_modes), points.dtype)
    expected1 = direct_type1(points, strengths, n_modes, **conventions)
    expected2 = direct_type2(points, modes, **conventions)
    for each in eps:
        result1 = gpu.nufft1(points, strengths, n_modes, each, **conventions)
        result2 = gpu.nufft2(points, modes, each, **conventions)
        assert result1.dtype == result2.dtype == modes.dtype
        assert relative_error(result1, expected1) <= 3 * each
        assert relative_error(result2, expected2) <= 3 * each


def choices(gpu):
    return gpu.last_timing.steps[0].choices


@each_precision
@each_dimension
@pytest.mark.parametrize("batch", [(), (5,)], ids=["single", "batch"])
def test_error_is_within_three_eps(gpu, real, n_modes, batch):
    points = uniform_points((500, len(n_modes)), real)
    assert_both_types(gpu, points, n_modes, tolerances(real), batch)


@each_precision
@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_the_outermost_mode_alone_is_within_three_eps(gpu, real, dimensions):
    points = uniform_points((2000, dimensions), real)
    modes = np.zeros((16,) * dimensions, np.result_type(real, np.complex64))
    modes.flat[0] = 1
    expected = direct_type2(points, modes)
    for eps in tolerances(real):
        assert relative_error(gpu.nufft2(points, modes, eps), expected) <= 3 * eps


@pytest.mark.parametrize("size", range(60, 66))
def test_volumes_of_60_to_65_modes_meet_every_eps(gpu, size):
    assert_both_types(
        gpu, uniform_points((100, 3), np.float64), (size,) * 3, tolerances(np.float64)
    )


@each_dimension
@pytest.mark.parametrize("isign", [1, -1])
@pytest.mark.parametrize("modeord", [0, 1])
def test_signs_and_mode_orders(gpu, n_modes, isign, modeord):
    points = uniform_points((200, len(n_modes)), np.float32)
    assert_both_types(gpu, points, n_modes, isign=isign, modeord=modeord)


@pytest.mark.parametrize(
    "n_modes", [(1,), (2,), (511,), (513,), (1, 1), (1, 70), (70, 1), (1, 1, 1), (2, 37, 3)]
)
def test_thin_and_odd_sizes(gpu, n_modes):
    assert_both_types(gpu, uniform_points((300, len(n_modes)), np.float64), n_modes, batch=(2,))


@each_dimension
@pytest.mark.parametrize("count", [1, 31, 32, 33, 65, 2047, 2049])
def test_point_counts_around_a_chunk(gpu, n_modes, count):
    assert_both_types(gpu, uniform_points((count, len(n_modes)), np.float32), n_modes)


@each_precision
@pytest.mark.parametrize("transforms", [1, 2, 3, 4, 7, 8, 9, 17])
def test_transform_counts_around_a_group(gpu, real, transforms):
    assert_both_types(gpu, uniform_points((150, 2), real), (12, 15), batch=(transforms,))


@pytest.mark.parametrize(
    ("real", "eps", "n_modes", "batch"),
    [
        (np.float32, 1e-3, (3000,), (48,)),
        (np.float32, 1e-4, (90, 125), (12,)),
        (np.float32, 1e-2, (50, 48, 56), ()),
        (np.float64, 1e-8, (90, 125), (12,)),
    ],
)
def test_sparse_points_get_a_smaller_grid(gpu, real, eps, n_modes, batch):
    assert_both_types(gpu, uniform_points((100, len(n_modes)), real), n_modes, [eps], batch)
    assert choices(gpu)["upsampling"] == "1.25"


def test_the_smaller_grid_meets_eps_with_all_points_in_one_cell(gpu):
    # The smaller grid magnifies rounding most, and a crowded cell has the most rounding.
    points = 1 + uniform_points((260_000, 2), np.float32) / 1000
    strengths = np.stack([random_values((len(points),), np.float32), np.ones(len(points), "c8")])
    modes = gpu.nufft1(points, strengths, (384, 384), eps=1e-4)
    assert choices(gpu)["upsampling"] == "1.25"
    expected = nufft.direct_type1_at(points, strengths, [nufft.frequencies(384)[::48]] * 2)
    for transform in range(2):
        assert relative_error(modes[transform, ::48, ::48], expected[transform]) <= 3e-4


@each_precision
@each_dimension
def test_independent_sets(gpu, real, n_modes):
    points = uniform_points((3, 77, len(n_modes)), real)
    strengths, modes = random_values((3, 5, 77), real), random_values((3, 5, *n_modes), real)
    expected1 = [direct_type1(*each, n_modes) for each in zip(points, strengths, strict=True)]
    expected2 = [direct_type2(*each) for each in zip(points, modes, strict=True)]
    assert relative_error(gpu.nufft1(points, strengths, n_modes), expected1) <= 3e-6
    assert relative_error(gpu.nufft2(points, modes), expected2) <= 3e-6


@pytest.mark.parametrize(("sets", "transforms"), [(2, 4501), (1501, 3)])
def test_transforms_that_take_several_uneven_batches(gpu, sets, transforms):
    # Each grid has 16^3 cells of 16 bytes, however few the modes.
    points = uniform_points((sets, 2, 3), np.float64)
    strengths = random_values((sets, transforms, 2), np.float64)
    modes = gpu.nufft1(points, strengths, (2, 1, 2))
    assert int(choices(gpu)["batch"]) < sets * transforms
    values = gpu.nufft2(points, modes)
    for i in (0, sets // 2, sets - 1):
        assert relative_error(modes[i], direct_type1(points[i], strengths[i], (2, 1, 2))) <= 3e-6
        assert relative_error(values[i], direct_type2(points[i], modes[i])) <= 3e-6


@each_precision
@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_points_on_nodes_at_the_seams_and_far_away(gpu, real, dimensions):
    seams = np.array([-np.pi, 0, np.pi, 2 * np.pi], real)
    # 16 modes have 32 cells, so these are the nodes and the points halfway between them.
    nodes = np.arange(-32, 32) * (2 * np.pi / 64)
    beside = [np.nextafter(seams, real(side)) for side in (-9, 9)]
    far = [1000.5, -1000.5, 1e6, 3e9, -1e20, 1e36]
    for values in (nodes, np.concatenate([seams, *beside]), far):
        points = np.random.default_rng(0).choice(np.asarray(values, real), (200, dimensions))
        assert_both_types(gpu, points, (16,) * dimensions, [1e-4, tolerances(real)[-1]])


@each_dimension
def test_points_crowded_into_one_cell(gpu, n_modes):
    points = 1 + uniform_points((20_000, len(n_modes)), np.float32) / 100
    assert_both_types(gpu, points, n_modes)


@each_precision
@each_dimension
def test_thousands_of_coincident_points_of_equal_strength(gpu, real, n_modes):
    points, eps = np.full((2000, len(n_modes)), 0.3, real), tolerances(real)[-1]
    strengths = np.ones(len(points), np.result_type(real, np.complex64))
    expected = len(points) * direct_type1(points[:1], strengths[:1], n_modes)
    assert relative_error(gpu.nufft1(points, strengths, n_modes, eps), expected) <= 3 * eps


def test_sets_with_over_2_to_the_24_bins(gpu):
    # CUDA sorts these by radix, and smaller problems in buckets.
    points = uniform_points((2, 300, 2), np.float32)
    strengths = random_values((2, 1, 300), np.float32)
    modes = gpu.nufft1(points, strengths, (2050, 2050), upsampling=2, bin_size=1, keep=True)
    for x, c, result in zip(points, strengths, modes[..., ::99, ::99].numpy(), strict=True):
        expected = nufft.direct_type1_at(x, c, [nufft.frequencies(2050)[::99]] * 2)
        assert relative_error(result, expected) <= 3e-6


@each_precision
@each_dimension
def test_sets_of_crowded_and_scattered_points(gpu, real, n_modes):
    # CUDA sorts a bucket of over 2^15 points in pieces.
    points = uniform_points((2, 80_001, len(n_modes)), real)
    points[:, ::2] = 1 + points[:, ::2] / 1000
    modes = random_values((2, 1, *n_modes), real)
    for x, f, values in zip(points, modes, gpu.nufft2(points, modes, 1e-5), strict=True):
        assert np.isfinite(values).all()
        assert relative_error(values[:, ::101], direct_type2(x[::101], f)) <= 3e-5


def test_a_corner_mode_on_a_lattice_needs_a_third_of_the_eps(gpu):
    axis = (np.arange(16) + 0.5) * (2 * np.pi / 16) - np.pi
    points = np.stack(np.meshgrid(axis, axis, axis), axis=-1).reshape(-1, 3)
    modes = np.zeros((8, 8, 8), complex)
    modes[0, 0, 0] = 1
    expected = direct_type2(points, modes)
    for eps in tolerances(np.float64)[:-2]:
        assert relative_error(gpu.nufft2(points, modes, eps / 3), expected) <= 3 * eps


@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_one_number_of_modes_is_for_every_axis(gpu, dimensions):
    points = uniform_points((40, dimensions), np.float32)
    strengths = random_values((40,), np.float32)
    expected = direct_type1(points, strengths, (6,) * dimensions)
    assert relative_error(gpu.nufft1(points, strengths, 6), expected) <= 3e-6


@each_precision
@pytest.mark.filterwarnings("error")
def test_the_floor_as_a_float32_does_not_warn(gpu, real):
    assert_both_types(gpu, uniform_points((50, 1), real), (30,), [np.float32(tolerances(real)[-1])])


@each_precision
@each_dimension
def test_the_types_are_adjoint_to_rounding(gpu, real, n_modes):
    points = uniform_points((400, len(n_modes)), real)
    strengths, modes = random_values((400,), real), random_values(n_modes, real, seed=2)
    spectrum = gpu.nufft1(points, strengths, n_modes, eps=1e-2).astype(np.complex128)
    values = gpu.nufft2(points, modes, eps=1e-2).astype(np.complex128)
    gap = abs(np.vdot(modes, spectrum) - np.vdot(values, strengths))
    assert gap <= 2 * np.finfo(real).eps * np.linalg.norm(modes) * np.linalg.norm(spectrum)


@each_dimension
@pytest.mark.parametrize("conventions", [{}, {"isign": 1, "modeord": 1}, {"isign": -1}], ids=str)
def test_the_same_arguments_give_finuffts_answer(gpu, n_modes, conventions):
    finufft = pytest.importorskip("finufft")
    points = uniform_points((300, len(n_modes)), np.float64)
    strengths, modes = random_values((2, 300), np.float64), random_values((2, *n_modes), np.float64)
    type1, type2 = (getattr(finufft, f"nufft{len(n_modes)}d{kind}") for kind in (1, 2))
    expected1 = type1(*points.T.copy(), strengths, n_modes, eps=1e-13, nthreads=1, **conventions)
    expected2 = type2(*points.T.copy(), modes, eps=1e-13, nthreads=1, **conventions)
    result1 = gpu.nufft1(points, strengths, n_modes, eps=1e-9, **conventions)
    assert relative_error(result1, expected1) <= 3e-9
    assert relative_error(gpu.nufft2(points, modes, eps=1e-9, **conventions), expected2) <= 3e-9


@pytest.mark.parametrize("reference", ["direct sum", "finufft"])
def test_a_radial_scan_of_the_phantom(gpu, reference):
    points = nufft.radial_points(spokes=201, samples=256)
    phantom = nufft.shepp_logan(128)
    scan = gpu.nufft2(points, phantom.astype(np.complex64), eps=1e-5)
    # The area of k-space that each sample stands for, over (2 pi)^2.
    step = 2 * np.pi / 256
    areas = np.maximum(np.hypot(*points.T), step / 6) * step * (np.pi / 201) / (2 * np.pi) ** 2
    weighted = (scan * areas).astype(np.complex64)
    image = gpu.nufft1(points, weighted, phantom.shape, eps=1e-5)
    if reference == "finufft":
        finufft = pytest.importorskip("finufft")
        x, y = np.ascontiguousarray(points.T, np.float64)
        expected_scan = finufft.nufft2d2(x, y, phantom.astype(complex), eps=1e-12, nthreads=1)
        expected_image = finufft.nufft2d1(
            x, y, weighted.astype(complex), phantom.shape, eps=1e-12, nthreads=1
        )
    else:
        expected_scan = direct_type2(points, phantom)
        expected_image = direct_type1(points, weighted, phantom.shape)
    assert relative_error(scan, expected_scan) <= 3e-5
    assert relative_error(image, expected_image) <= 3e-5
    # A disc of k-space leaves out the corners, which blurs the skull's edge.
    assert relative_error(image, phantom) < 0.2


def test_the_demonstration_is_right(gpu):
    shown = nufft.demonstrate(gpu)
    assert relative_error(shown.result, shown.expected) <= shown.tolerance


@each_precision
def test_an_eps_below_the_floor_runs_at_the_floor_and_says_so(gpu, real):
    floor = tolerances(real)[-1]
    points, modes = uniform_points((50, 1), real), random_values((30,), real)
    with pytest.warns(kw.ServerWarning, match=f"eps is 1e-20, but .* reaches only {floor:g}"):
        values = gpu.nufft2(points, modes, eps=1e-20)
    assert relative_error(values, direct_type2(points, modes)) <= 3 * floor


@pytest.mark.parametrize(
    ("points_shape", "batch", "n_modes"),
    [((0, 2), (), (4, 5)), ((6, 2), (0,), (4, 5)), ((6, 2), (), (4, 0)), ((0, 6, 1), (0, 2), (4,))],
)
def test_empty_sums_are_zero(gpu, points_shape, batch, n_modes):
    points = uniform_points(points_shape, np.float32)
    strengths = np.ones((*batch, points_shape[-2]), np.complex64)
    modes = np.ones((*batch, *n_modes), np.complex64)
    np.testing.assert_array_equal(gpu.nufft1(points, strengths, n_modes), 0 * modes, strict=True)
    np.testing.assert_array_equal(gpu.nufft2(points, modes), 0 * strengths, strict=True)


def test_unaligned_and_transposed_views(gpu):
    points, data = uniform_points((41, 3), np.float32), random_values((9, 8, 5), np.float32)
    expected = direct_type2(points[1:], data.T)
    assert relative_error(gpu.nufft2(gpu.put(points)[1:], gpu.put(data).T), expected) <= 3e-6
    strengths = data.ravel()[:42]
    modes = gpu.nufft1(gpu.put(points.T.copy()).T, gpu.put(strengths)[1:], (4, 5, 6))
    assert relative_error(modes, direct_type1(points, strengths[1:], (4, 5, 6))) <= 3e-6


def test_a_nan_strength_stays_in_its_own_transform(gpu):
    points, strengths = uniform_points((60, 2), np.float32), random_values((8, 60), np.float32)
    strengths[0, 7] = np.nan
    modes = gpu.nufft1(points, strengths, (10, 10))
    assert np.isnan(modes[0]).all()
    assert relative_error(modes[1:], direct_type1(points, strengths[1:], (10, 10))) <= 3e-6


def test_resident_points_are_sorted_once_for_both_types(gpu):
    points, strengths = uniform_points((5000, 2), np.float32), random_values((5000,), np.float32)
    resident = gpu.put(points)
    modes = gpu.nufft1(resident, strengths, (24, 24))
    assert gpu.last_timing.prepare > 0
    batch = np.stack([modes] * 6)
    values = gpu.nufft2(resident, batch, modeord=1)
    assert gpu.last_timing.prepare == 0
    assert relative_error(values, direct_type2(points, batch, modeord=1)) <= 3e-6
    assert choices(gpu).keys() >= {"method", "upsampling", "width", "grid", "bin", "batch"}
    assert choices(gpu)["grid"] == "48x48"


def test_a_thousand_changes_of_points_need_no_new_plan_and_no_more_memory(gpu):
    modes = gpu.put(random_values((16, 16), np.float32))
    used = []
    for change in range(1000):
        points = gpu.put(uniform_points((1000 + change, 2), np.float32, seed=change))
        gpu.nufft2(points, modes)
        assert change == 0 or gpu.last_timing.compile == 0
        points.release()
        if change in (9, 999):
            used.append(gpu.info().device_memory_used_bytes)
    # Keeping every set's sorted points would take 24 MB.
    assert used[1] - used[0] < 1 << 20


def test_one_new_problem_from_many_threads(gpu):
    def error(seed):
        points = uniform_points((300, 2), np.float32, seed)
        strengths = random_values((300,), np.float32, seed)
        modes = gpu.nufft1(points, strengths, (45, 77))
        return relative_error(modes, direct_type1(points, strengths, (45, 77)))

    with ThreadPoolExecutor(8) as threads:
        assert max(threads.map(error, range(32))) <= 3e-6


@pytest.mark.large
def test_float32_stays_accurate_at_2_to_the_25_modes(gpu):
    size = 1 << 25
    points, strengths = uniform_points((4, 1), np.float32), random_values((4,), np.float32)
    modes = gpu.nufft1(points, strengths, size, keep=True)
    for part in (slice(0, 4096), slice(5, None, 8191), slice(size - 4096, None)):
        k = np.arange(*part.indices(size)) - size // 2
        expected = nufft.direct_type1_at(points, strengths, [k])
        assert relative_error(modes[part].numpy(), expected) <= 3e-6
    # The sum over k of exp(i k (x - y)) is `size` where x = y, and of order 1 elsewhere.
    assert relative_error(gpu.nufft2(points, modes), size * strengths) <= 3e-6


@pytest.mark.large
def test_millions_of_points_on_a_small_grid(gpu):
    count = (1 << 22) + 3
    points, strengths = uniform_points((count, 2), np.float32), random_values((count,), np.float32)
    resident = gpu.put(points)
    modes = gpu.nufft1(resident, strengths, (64, 64), eps=1e-5)
    corners = nufft.direct_type1_at(points, strengths, [np.array([-32, 31])] * 2)
    assert np.abs(modes[::63, ::63] - corners).max() <= 1e-4 * np.sqrt(count)
    values = gpu.nufft2(resident, modes, eps=1e-5)
    assert np.isfinite(values).all()
    assert relative_error(values[::-4099], direct_type2(points[::-4099], modes)) <= 3e-5


@pytest.mark.large
def test_float32_sums_of_millions_of_points_into_a_few_cells(gpu):
    count = 1 << 22
    points, strengths = uniform_points((count, 1), np.float32), random_values((count,), np.float32)
    assert (
        relative_error(gpu.nufft1(points, strengths, 4), direct_type1(points, strengths, (4,)))
        <= 3e-6
    )


@pytest.mark.large
def test_a_volume_whose_fft_is_pruned(gpu):
    points = uniform_points((30, 3), np.float64)
    assert_both_types(gpu, points, (83, 80, 81), [1e-13], batch=(2,))


@pytest.mark.large
def test_more_than_2_to_the_31_values(gpu, backend):
    if backend == "cpu":
        pytest.skip("needs 17 GiB")
    count, transforms = 1 << 16, (1 << 15) + 1
    points, modes = uniform_points((count, 1), np.float32), random_values((transforms, 8), "f4")
    values = gpu.nufft2(points, modes, eps=1e-5, keep=True)
    last = values[-1].numpy()
    assert relative_error(last, direct_type2(points, modes[-1])) <= 3e-5
    back = gpu.nufft1(points, values, 8, eps=1e-5)
    values.release()
    assert relative_error(back[-1], direct_type1(points, last, (8,))) <= 3e-5
