"""A small float64 call of each operation that PyTorch and JAX wrap."""

from dataclasses import dataclass, field

import numpy as np

import kernelwire as kw
from problems.mace import u_matrices
from problems.pairformer import update_weights

PRODUCT = kw.TensorProduct.channelwise("2x0e+2x1o", "0e+1o", "0e+1o")
CONTRACTION = kw.SymmetricContraction([u_matrices(1, degree, 2) for degree in (0, 1)])


@dataclass
class Case:
    operation: str
    variables: list
    """The arguments to differentiate by."""
    before: tuple = ()
    keywords: dict = field(default_factory=dict)
    order: int = 1
    step: float = 1e-6
    tolerance: float = 1e-6

    def on(self, module, **keywords):
        function = getattr(module, self.operation)
        return lambda *variables: function(*self.before, *variables, **self.keywords, **keywords)


def cases():
    rng = np.random.default_rng(0)

    def real(*shapes, dtype=np.float64):
        return [rng.standard_normal(shape).astype(dtype) for shape in shapes]

    def complex_(*shape):
        return rng.standard_normal(shape) + 1j * rng.standard_normal(shape)

    sizes = PRODUCT.dim_in1, PRODUCT.dim_in2, PRODUCT.weight_numel
    graph = {"senders": np.array([0, 2, 1]), "receivers": np.array([1, 1, 0]), "num_nodes": 2}
    exact = {"eps": 1e-12}
    # Attention has no float64, so its finite differences are coarse.
    coarse = {"step": 1e-2, "tolerance": 1e-2}
    return {
        "tensor_product": Case(
            "tensor_product", real(*((3, each) for each in sizes)), (PRODUCT,), order=2
        ),
        "convolution": Case(
            "tensor_product", real(*((3, each) for each in sizes)), (PRODUCT,), graph, order=2
        ),
        "spherical_harmonics": Case(
            "spherical_harmonics", real((4, 3)), (2,), {"normalize": True}, order=2
        ),
        "nufft1": Case("nufft1", [*real((5, 2)), complex_(5)], (), exact | {"n_modes": (4, 3)}),
        "nufft2": Case("nufft2", [*real((5, 1)), complex_(2, 6)], (), exact),
        "nufft3": Case("nufft3", [*real((5, 1)), complex_(5), *real((4, 1))], (), exact),
        "indexed_linear": Case(
            "indexed_linear", real((5, 3), (3, 3, 2)), (), {"counts": np.array([2, 0, 3])}
        ),
        "gather_reduce": Case(
            "gather_reduce", real((4, 3)), (), {"indices": [[0, 2], [2, -1]], "reduce": "mean"}
        ),
        "attention": Case(
            "attention",
            real((1, 2, 3, 8), (1, 1, 4, 8), (1, 1, 4, 8), dtype=np.float32),
            keywords={"causal": "bottom_right"},
            **coarse,
        ),
        "triangle_attention": Case(
            "triangle_attention",
            real(*[(1, 2, 1, 3, 8)] * 3, (1, 1, 1, 3, 3), dtype=np.float32),
            keywords={"scale": 0.3},
            **coarse,
        ),
        "symmetric_contraction": Case(
            "symmetric_contraction",
            real((3, 2, 4), (2, CONTRACTION.weight_count, 2)),
            (CONTRACTION,),
            {"species": np.array([1, 0, 1])},
            order=2,
        ),
        "triangle_multiplicative_update": Case(
            "triangle_multiplicative_update",
            real((2, 2, 3)),
            keywords=update_weights(3, 4, 2, np.float64),
        ),
    }
