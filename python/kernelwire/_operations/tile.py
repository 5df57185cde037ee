"""Users' own kernels."""

from typing import Any

from kernelwire._errors import InvalidArgument
from kernelwire._operations.base import Argument, Caller, CallOptions, R
from kernelwire.tile._kernel import Kernel, Output


class TileOperations(Caller[R]):
    """The kernels of `kw.tile`."""

    def tile_kernel(self, kernel: Kernel, /, *tensors: Argument | Output, **keywords: Any) -> R:
        """Run a kernel that `kw.tile.make` or `kw.tile.jit` gave.

        Args:
            kernel: The kernel.
            *tensors: One for each of its tensors; a scalar may be a Python number. One that the
                kernel stores to is a `kw.tile.Output`, which starts as zeros, or else a tensor to
                start from. That is copied unless it is donated.
            **keywords: The symbols' values by name; `warps` and `stages`; `tune=False`, to take the
                server's first guess at open block sizes; `compile_seconds`, a limit below the
                server's 60; and `keep`, `timeout` and `priority`.

        Returns:
            The tensor that the kernel stores to, or a tuple of several.
        """
        if not isinstance(kernel, Kernel):
            raise InvalidArgument(f"the kernel is a {type(kernel).__name__}; see kw.tile.make")
        options: Any = {
            name: keywords.pop(name) for name in CallOptions.__optional_keys__ & keywords.keys()
        }
        inputs = [each for each in tensors if not isinstance(each, Output)]
        count = len(kernel._stored)
        step = kernel._step(tensors, keywords)
        return self._call(step, inputs, options, None if count == 1 else count)
