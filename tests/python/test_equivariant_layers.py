"""What equivariant models use round the product: its constructors, harmonics and contractions."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from e3nn import o3

import kernelwire as kw
from problems.common import relative_error
from problems.mace import u_matrices
from test_gradients import check
from test_tensor_product import components_first, e3nn_product, random_operands

pytestmark = pytest.mark.usefixtures("float64_torch")


@pytest.mark.parametrize("layout", ["mul_ir", "ir_mul"])
def test_pairs_of_copies_share_an_output_block_with_other_modes(gpu, layout):
    arguments = {
        "irreps_in1": "4x1o + 6x1o + 24x0e",
        "irreps_in2": "6x1o + 4x0e + 1x1o",
        "irreps_out": "24x1o + 24x2e + 4x1e",
        "instructions": [
            (1, 1, 0, "uvuv", True),
            (2, 0, 0, "uvu", True),
            (0, 1, 0, "uvw", True),
            (2, 2, 0, "uvuv", False),
            (0, 0, 1, "uvuv", False),
            (0, 2, 2, "uvuv", True),
        ],
        "shared_weights": False,
    }
    product = kw.TensorProduct(**arguments, layout=layout)
    x, y, weights = random_operands(product, 7, dtype=np.float64)
    arrays = [x, y, e3nn_product(arguments, x, y, weights)]
    if layout == "ir_mul":
        arrays = list(map(components_first, arrays, arguments.values()))
    assert relative_error(gpu.tensor_product(product, *arrays[:2], weights), arrays[2]) < 1e-12
    with pytest.raises(kw.InvalidArgument, match="must be the product of the others"):
        gpu.tensor_product(
            kw.TensorProduct("2x0e", "2x0e", "2x0e", [(0, 0, 0, "uvuv", False)]), x, y
        )


def test_the_callers_coefficients_replace_ours(gpu):
    rng = np.random.default_rng(0)
    x, y, given = rng.standard_normal(3), rng.standard_normal(5), rng.standard_normal((3, 5, 5))

    def product(coefficients):
        instructions = [(0, 0, 0, "uvu", False)]
        return kw.TensorProduct(
            "1o", "2e", "2o", instructions, coefficients=lambda *_: coefficients
        )

    for each in given, -given, 0 * given:
        expected = np.sqrt(5) * np.einsum("abc,a,b->c", each, x, y)
        np.testing.assert_allclose(gpu.tensor_product(product(each), x, y), expected)
    with pytest.raises(
        kw.InvalidArgument, match=r"instruction 0: .*\[1, 2, 2\] have shape \(5, 5\)"
    ):
        product(given[0])
    with pytest.raises(kw.InvalidArgument, match=r"instruction 0: .* a coefficient is not finite"):
        gpu.tensor_product(product(given * np.inf), x, y)


def test_a_module_of_e3nn_0_4_keeps_its_signs(gpu, monkeypatch):
    instructions = [(0, 0, 0, "uvu", True), (0, 0, 1, "uvu", True)]
    module = o3.TensorProduct("2x1o", "2e", "2x2o + 2x1o", instructions, _optimize_einsums=False)
    x, y = torch.randn(3, 6), torch.randn(3, 5)
    expected = module(x, y).detach().numpy() * np.repeat([-1, 1], [10, 6])
    # The triples up to l = 3 whose sign is the other one in e3nn 0.4.4.
    flipped = {(1, 2, 2), (1, 3, 3), (2, 1, 2), (2, 2, 1), (3, 1, 3), (3, 3, 1)}
    recent = o3.wigner_3j
    monkeypatch.setattr("e3nn.__version__", "0.4.4")
    monkeypatch.setattr(
        o3, "wigner_3j", lambda *ls, **options: recent(*ls, **options) * (-1) ** (ls in flipped)
    )
    product = kw.TensorProduct.from_e3nn(module)
    result = gpu.tensor_product(product, x.numpy(), y.numpy(), module.weight.detach().numpy())
    assert relative_error(result, expected) < 1e-12


def test_the_constructors_order_paths_as_e3nn_and_mace_do(gpu):
    irreps = "3x0e + 2x1o + 2x1e", "0e + 2x1o", "2x1e + 3x0e + 4x1o"
    module = o3.FullyConnectedTensorProduct(*irreps)
    product = kw.TensorProduct.fully_connected(*irreps)
    x, y, _ = random_operands(product, 4, dtype=np.float64)
    expected = module(torch.from_numpy(x), torch.from_numpy(y)).detach()
    result = gpu.tensor_product(product, x, y, module.weight.detach())
    assert relative_error(result, expected) < 1e-12

    instructions = [(0, 0, 0), (1, 1, 1), (0, 1, 2), (1, 0, 3), (1, 1, 4)]
    assert kw.TensorProduct.channelwise(
        "8x0e + 4x1o", "0e + 1o", "1e + 0e + 1o + 0e"
    ) == kw.TensorProduct(
        "8x0e + 4x1o",
        "0e + 1o",
        "8x0e + 4x0e + 8x1o + 4x1o + 4x1e",
        [(*each, "uvu", True) for each in instructions],
        shared_weights=False,
    )


@pytest.mark.parametrize("normalization", ["integral", "component", "norm"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_spherical_harmonics_equal_e3nns(gpu, normalization, dtype, tolerance):
    vectors = np.random.default_rng(0).standard_normal((5, 20, 3)).astype(dtype)
    vectors[0, :4] = [[0, 0, 0], [1, 0, 0], [0, -2, 0], [0, 0, 1e-3]]
    for ls, normalize in [
        ([0, 1, 2, 3, 4], True),
        (list(range(13)), True),
        ([3, 0, 3], False),
        (2, False),
    ]:
        result = gpu.spherical_harmonics(ls, vectors, normalize, normalization)
        expected = o3.spherical_harmonics(
            ls, torch.from_numpy(vectors).double(), normalize, normalization
        )
        assert result.dtype == dtype
        assert relative_error(result, expected) < tolerance


def test_spherical_harmonics_have_first_and_second_derivatives(gpu):
    vectors = np.random.default_rng(0).standard_normal((2, 3))
    check(gpu, lambda x: gpu.spherical_harmonics(range(4), x, True), vectors, tolerance=1e-6)
    at_zero = gpu.grad(lambda x: gpu.spherical_harmonics([0, 2], x, True).sum())(np.zeros(3))
    assert not at_zero.any()


def test_spherical_harmonics_take_e3nns_irreps_as_text(gpu):
    vectors = np.random.default_rng(0).standard_normal((5, 3))
    expected = gpu.spherical_harmonics([1, 1, 2], vectors, True)
    np.testing.assert_array_equal(gpu.spherical_harmonics("2x1o + 2e", vectors, True), expected)


def test_bad_harmonics_are_refused(gpu):
    for ls, shape, message in [
        (13, 3, "l is 13"),
        ([], 3, "number of degrees is 0"),
        (1, (3, 2), r"\[..., 3\]"),
    ]:
        with pytest.raises(kw.InvalidArgument, match=message):
            gpu.spherical_harmonics(ls, np.ones(shape), True)


def test_the_symmetric_contraction_equals_its_einsums(gpu):
    rng = np.random.default_rng(0)
    matrices = [u_matrices(2, degree, 3) for degree in (0, 1)]
    # As MACE keeps a scalar's, and with entries that are not symmetric.
    given = [[each[0] for each in matrices[0]], matrices[1]]
    matrices[1][1] += rng.standard_normal(matrices[1][1].shape)
    contraction = kw.SymmetricContraction(given)
    x, species = rng.standard_normal((6, 5, 9)), np.array([2, 0, 0, 1, 2, 2])
    weights = rng.standard_normal((3, contraction.weight_count, 5))

    rest, blocks = weights[species], []
    for of_irrep in matrices:
        block = 0
        for degree, matrix in enumerate(of_irrep, start=1):
            own, rest = np.split(rest, [matrix.shape[-1]], axis=1)
            factors = ",".join(f"bc{letter}" for letter in "xyz"[:degree])
            block += np.einsum(
                f"m{'xyz'[:degree]}k,bkc,{factors}->bcm", matrix, own, *[x] * degree, optimize=True
            )
        blocks.append(block.reshape(6, -1))
    result = gpu.symmetric_contraction(contraction, x, weights, species)
    assert relative_error(result, np.hstack(blocks)) < 1e-12
    with pytest.raises(kw.InvalidArgument, match=r"must be \[nodes, channels, 9\]"):
        gpu.symmetric_contraction(contraction, x[..., 1:], weights, species)
    with pytest.raises(kw.InvalidArgument, match="is 3, but input 1 has 3 rows"):
        gpu.symmetric_contraction(contraction, x, weights, species + 1)
    with pytest.raises(kw.InvalidArgument, match="irrep 0 and degree 2 has shape"):
        kw.SymmetricContraction([[np.ones((9, 1)), np.ones((9, 8, 1))]])


def test_a_mace_modules_weights_load_by_irrep_degree_and_species(gpu):
    rng = np.random.default_rng(1)
    x, species = rng.standard_normal((4, 2, 9)), np.array([2, 0, 1, 2])
    contractions, blocks = [], []
    for matrices in u_matrices(2, 0, 3), u_matrices(2, 1, 3):
        weights = [rng.standard_normal((3, each.shape[-1], 2)) for each in matrices]
        block = 0
        for degree in 3, 2, 1:
            term = np.einsum("...k,bkc->bc...", matrices[degree - 1], weights[degree - 1][species])
            block = np.einsum("bc...i,bci->bc...", block + term, x)
        blocks.append(block.reshape(4, -1))
        contractions.append(
            SimpleNamespace(
                correlation=3,
                U_tensors=lambda degree, own=matrices: torch.tensor(own[degree - 1]),
                weights_max=torch.tensor(weights[2]),
                weights=[torch.tensor(weights[1]), torch.tensor(weights[0])],
            )
        )
    loaded, weights = kw.SymmetricContraction.from_mace(SimpleNamespace(contractions=contractions))
    result = gpu.symmetric_contraction(loaded, x, weights, species)
    assert relative_error(result, np.hstack(blocks)) < 1e-12


def test_cuequivariances_descriptors_equal_its_own_evaluation(gpu):
    cue = pytest.importorskip("cuequivariance")
    features, mixed, harmonics = (
        cue.Irreps("O3", each) for each in ("8x0e + 8x1o", "12x0e + 8x1o", "0e + 1o + 2e")
    )
    channelwise = cue.descriptors.channelwise_tensor_product(features, harmonics, harmonics)
    descriptors = [
        (channelwise, 8),
        (channelwise.polynomial.backward([True] * 3, [True])[0], 8),
        (cue.descriptors.channelwise_tensor_product(mixed, harmonics, harmonics), 4),
        (cue.descriptors.fully_connected_tensor_product(features, harmonics, mixed), 4),
        (cue.descriptors.linear(mixed, features), 8),
        (cue.descriptors.spherical_harmonics(cue.SO3(1), [0, 1, 2, 3]), 1),
        (cue.descriptors.symmetric_contraction(features, features, (1, 2)), 8),
    ]
    rng = np.random.default_rng(0)
    for described, channels in descriptors:
        polynomial = getattr(described, "polynomial", described)
        descriptor, shapes = kw.SegmentedPolynomial.from_cuequivariance(described)
        assert max(extent for _, extent in shapes) == channels
        inputs = [rng.standard_normal((3, *shape)) for shape in shapes[: descriptor.num_inputs]]
        outputs = [((3, *shape), float) for shape in shapes[descriptor.num_inputs :]]
        expected = polynomial(*(each.reshape(3, -1) for each in inputs))
        results = gpu.segmented_polynomial(descriptor, inputs, outputs)
        for result, each in itertools.zip_longest(results, expected):
            assert relative_error(result.reshape(3, -1), each) < 1e-12
