"""`out = beta * c + alpha * a @ b`, from matmul's arrangement and application."""

from examples.tile import matmul
from kernelwire import tile
from kernelwire.tile import Tensor, Tile


def arrangement(
    c: Tensor, a: Tensor, b: Tensor, beta: Tensor, alpha: Tensor, out: Tensor
) -> tuple[Tensor, ...]:
    a, b, out = matmul.arrangement(a, b, out)
    return c.tile((matmul.M, matmul.N)), a, b, beta, alpha, out


def application(c: Tile, a: Tile, b: Tile, beta: Tile, alpha: Tile, out: Tile) -> None:
    # Not into `out`, whose dtype may not hold the product until it is scaled.
    product = matmul.application(a, b, tile.zeros(out.shape))
    out = tile.where(beta == 0, 0, beta * c.to(product.dtype)) + alpha * product


tensors = [Tensor(rank) for rank in (2, 2, 2, 0, 0, 2)]
kernel = tile.make(arrangement, application, tensors)
