"""Tensors and kernels on any WebGPU adapter."""

from ..display.help import attach

# The public names are listed in __init__.pyi. Each is imported on first use.
__getattr__, __dir__, __all__ = attach(__name__, __file__)
