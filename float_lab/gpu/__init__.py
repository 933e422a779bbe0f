"""Tensors and kernels on any WebGPU adapter.

A function queues its work and returns a new tensor at once. Any of them raises `NoAdapterError` if there is no adapter,
and `MemoryError` if the GPU has no room for the result. These arguments mean the same wherever a function does not say
otherwise.

x, y
: a `Tensor` with any strides, a packed tensor, or an [array] or a number, which is uploaded as float32. The operands of
  an element-wise function broadcast together.

alpha
: the factor: a number, or a tensor or [array] that broadcasts with `x`

axis
: the axis to reduce, a tuple of axes, or None for all of them. A negative axis counts from the end.

keepdims
: whether each reduced axis stays in the result, with a length of 1

correction, ddof
: what to subtract from the count of values before dividing by it: 0 for a whole population, 1 for a sample. These are
  two names for one thing, so give one of them.

low, min
: the lower bound: a number, or a tensor or [array] that broadcasts with `x`. None leaves that side open.

high, max
: the upper bound: a number, or a tensor or [array] that broadcasts with `x`. None leaves that side open.

indices
: whole numbers, as an int, a list, an array or a tensor. Negative ones count from the end. Those on the host are
  checked. Those in a tensor, as is every input of a replay, cannot be checked without waiting for the GPU, so a bad one
  gives NaN, or False in a table of truth values. A tensor can index an axis of under `2**24` entries.

descending
: whether the largest value comes first

shape
: the length of each axis, as a tuple, or an int for a vector

eps
: a small number, 0 or more, that keeps the norm's division safe for a vector of zeros
"""

from ..display.help import attach

# The public names are listed in __init__.pyi. Each is imported on first use.
__getattr__, __dir__, __all__ = attach(__name__, __file__)
