"""e3nn's tensor product modules, run on `kw.default()`. See docs/frameworks.md."""

import functools
from typing import Any, TypeVar

import torch
from e3nn import o3

from kernelwire._errors import Error
from kernelwire._operations import tensor_product as _descriptors
from kernelwire.torch import tensor_product

__all__ = ["FullyConnectedTensorProduct", "TensorProduct", "convert"]

Module = TypeVar("Module", bound=torch.nn.Module)


class TensorProduct(o3.TensorProduct):  # type: ignore[misc]
    """`e3nn.o3.TensorProduct`, with its arguments, attributes and `state_dict`."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.descriptor = _descriptors.TensorProduct.from_e3nn(self)

    def forward(self, x: Any, y: Any, weight: Any = None, **graph: Any) -> Any:
        """As in e3nn. With `senders`, `receivers` and maybe `num_nodes`, the fused convolution."""
        weights = self._get_weights(weight) if self.weight_numel else None
        return tensor_product(self.descriptor, x, y, weights, **graph)


class FullyConnectedTensorProduct(o3.FullyConnectedTensorProduct, TensorProduct):  # type: ignore[misc]
    """`e3nn.o3.FullyConnectedTensorProduct`, likewise."""


def convert(model: Module) -> Module:
    """Have every `e3nn.o3.TensorProduct` in `model` run on the server, and return `model`.

    A subclass with a `forward` of its own keeps that, and its `super().forward` is ours. If any
    product is refused, none is converted.
    """
    found = []
    for name, module in model.named_modules():
        if isinstance(module, o3.TensorProduct) and not isinstance(module, TensorProduct):
            try:
                found.append((module, _descriptors.TensorProduct.from_e3nn(module)))
            except Error as error:
                raise type(error)(f"{name or 'model'} ({type(module).__name__}): {error}") from None
    for module, descriptor in found:
        kind: Any = type(module)
        module.descriptor, module.__class__ = descriptor, _counterpart(kind)
    return model


@functools.cache
def _counterpart(kind: Any) -> type:
    ours = {
        o3.TensorProduct: TensorProduct,
        o3.FullyConnectedTensorProduct: FullyConnectedTensorProduct,
    }

    def reduce(self: Any, protocol: int) -> Any:
        """Pickle could not find the new class by its name."""
        return _blank, (kind,), self.__getstate__()

    return ours.get(kind) or type(kind.__name__, (kind, TensorProduct), {"__reduce_ex__": reduce})


def _blank(kind: type) -> Any:
    return object.__new__(_counterpart(kind))
