"""kernelwire.finufft, against the package through the same arguments."""

import inspect
import itertools

import numpy as np
import pytest

import kernelwire as kw
import kernelwire.finufft as ours
from problems.common import relative_error

finufft = pytest.importorskip("finufft")
pytestmark = pytest.mark.usefixtures("default")

MODES = 6, 5, 4


def problem(dim, kind, *batch):
    rng = np.random.default_rng(dim)
    shape = (*batch, *(MODES[:dim] if kind == 2 else (20,)))
    data = rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
    return list(rng.uniform(-3, 3, (dim, 20))), data, list(rng.uniform(-2, 2, (dim, 7)))


@pytest.mark.parametrize(("dim", "kind"), list(itertools.product((1, 2, 3), (1, 2, 3))))
def test_a_function_has_finuffts_arguments_and_result(dim, kind):
    functions = [getattr(module, f"nufft{dim}d{kind}") for module in (ours, finufft)]
    mine, theirs = (inspect.signature(each).parameters.values() for each in functions)
    assert [(x.name, x.default) for x in mine] == [(x.name, x.default) for x in theirs]
    for batch, options in ((), {}), ((2,), {"isign": -1, "modeord": 1, "nthreads": 1}):
        points, data, targets = problem(dim, kind, *batch)
        rest = {1: [MODES[:dim]], 2: [], 3: targets}[kind]
        results = (each(*points, data, *rest, eps=1e-9, **options) for each in functions)
        assert relative_error(*results) < 1e-8


@pytest.mark.parametrize("kind", [1, 2, 3])
def test_a_plan_and_its_adjoint_equal_finuffts(kind):
    points, data, targets = problem(2, kind, 3)
    coordinates = dict(zip("xyst", points + targets * (kind == 3), strict=False))
    results = []
    for module in ours, finufft:
        plan = module.Plan(kind, 2 if kind == 3 else MODES[:2], 3, 1e-5, dtype="complex64")
        plan.setpts(**{name: each.astype(np.float32) for name, each in coordinates.items()})
        result = plan.execute(data.astype(np.complex64))
        results.append((result, plan.execute_adjoint(result)))
    for mine, theirs in zip(*results, strict=True):
        assert mine.dtype == np.complex64
        assert relative_error(mine, theirs) < 1e-4


def test_out_gives_the_modes_and_is_filled():
    (x, y), c, _ = problem(2, 1)
    out = np.empty((6, 5), complex)
    assert ours.nufft2d1(x, y, c, out=out) is out
    assert relative_error(out, finufft.nufft2d1(x, y, c, (6, 5))) < 1e-5


def test_finuffts_looser_habits_give_its_results():
    (x, y), c, _ = problem(2, 1)
    for arguments in (
        (x, y, c, 5),
        (x, y, c[None], (6, 5)),
        (x[:0], y[:0], c[:0], (6, 5)),
    ):
        results = (each.nufft2d1(*arguments, isign=0, eps=1e-9) for each in (ours, finufft))
        np.testing.assert_allclose(*results, atol=1e-7, strict=True)


def test_each_of_finuffts_options_may_be_given_as_zero():
    (x,), c, _ = problem(1, 1)
    options = {name: 0 for name, _ in finufft._finufft.FinufftOpts._fields_}
    assert relative_error(ours.nufft1d1(x, c, 6, **options), finufft.nufft1d1(x, c, 6)) < 1e-5


def test_mistakes_are_named():
    (x, y), c, _ = problem(2, 1)
    for call, message in (
        (lambda: ours.nufft2d1(x, y[1:], c, 4), "x, y of one length"),
        (lambda: ours.nufft2d1(x, y, c[1:], 4), r"data has shape \(19,\)"),
        (lambda: ours.nufft2d1(x, y, c), "n_modes or out"),
        (lambda: ours.nufft2d1(x, y, c, 4, np.empty((4, 4))), "out is float64"),
        (lambda: ours.nufft2d1(x, y, c, 4, mode_order=1), "no option 'mode_order'"),
        (lambda: ours.nufft2d1(x, y, c, 4, spreadinterponly=1), "spreading kernels differ"),
        (lambda: ours.nufft2d1(x, y, c, (4,)), "must have 2 axes"),
        (lambda: ours.nufft1d1(x.astype(np.float32), c, 4), "data is complex128"),
        (lambda: ours.nufft1d1(c, c, 4), "x is complex128"),
        (lambda: ours.Plan(1, 4, dtype="complex64").setpts(x), "x is float64"),
        (lambda: ours.Plan(3, (4, 4)), "must be 1, 2 or 3"),
        (lambda: ours.Plan(1, (4,)).execute(c), "setpts"),
    ):
        with pytest.raises(kw.InvalidArgument, match=message):
            call()
