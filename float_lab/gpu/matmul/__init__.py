"""The kernels behind `a @ b`, `gpu.sgemm` and `gpu.linear`."""

import sys
from types import ModuleType
from typing import Any, NoReturn


class _Package(ModuleType):
    # This package has the name of a NumPy function, so people call it.
    def __call__(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError("gpu.matmul is a package of kernels; multiply with a @ b, gpu.sgemm(a, b) or gpu.linear(x, w)")


sys.modules[__name__].__class__ = _Package
