"""`c = a @ b`."""

from kernelwire import tile
from kernelwire.tile import Tensor, Tile

M, N, K = (tile.block_size(name, lower_bound=16) for name in ("block_m", "block_n", "block_k"))


def arrangement(a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, ...]:
    c = c.tile((M, N))
    # Each program gets a row of a's tiles and a column of b's.
    a = a.tile((M, K)).tile((1, -1)).expand((-1, c.shape[1]))
    a.dtype = a.dtype.squeeze(0)
    b = b.tile((K, N)).tile((-1, 1)).expand((c.shape[0], -1))
    b.dtype = b.dtype.squeeze(1)
    return a, b, c


def application(a: Tile, b: Tile, c: Tile) -> Tile:
    total = tile.zeros(c.shape)
    for k in range(a.shape[0]):
        total += tile.dot(a[k], b[k])
    c = total
    return total


kernel = tile.make(arrangement, application, [Tensor(2)] * 3)
