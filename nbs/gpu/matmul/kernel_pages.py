"""What the pages of the four matmul kernels share: one style of diagram, and the parameters of a plain product."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import to_rgb

from float_lab.tools.style import COLORS


def diagram(shape, workgroup, thread, title, number=None, cell="value"):
    """Draw `out = x @ w.T` for a `shape` of (M, N, K).

    `workgroup` and `thread` are the indices along M, N and K that each takes. `number(n, k)` is the thread that reads
    a cell of `w`.
    """
    (m, n, k), (_, ax) = shape, plt.subplots(figsize=(7, 1.3 + 0.2 * (shape[0] + shape[1])), layout="constrained")
    for name, axes, left, top, color in [
        ("x: M by K", (0, 2), 0, 0, COLORS[0]),
        ("w: N by K", (1, 2), 0, m + 1.6, COLORS[1]),
        ("out = x @ w.T: M by N", (0, 1), k + 1.5, 0, COLORS[2]),
    ]:
        strength = np.full([shape[axis] for axis in axes], 0.07)
        for taken, level in ((workgroup, 0.35), (thread, 1.0)):
            strength[np.ix_(*(list(taken[axis]) for axis in axes))] = level
        down, across = (np.arange(length + 1) for length in strength.shape)
        shades = 1 - strength[..., None] * (1 - np.array(to_rgb(color)))
        ax.pcolormesh(left + across, top + down, shades, edgecolors="white", linewidth=0.8)
        ax.text(left, top - 0.3, name, color=color, weight="bold", fontsize=9)
    for i in workgroup[1] if number else ():
        for j in workgroup[2]:
            ink = "white" if i in thread[1] and j in thread[2] else "black"
            ax.text(j + 0.5, m + 2.15 + i, number(i, j), color=ink, ha="center", va="center", fontsize=8)
    key = [f"A cell along K is a {cell}.", "Mid tone: one workgroup.", "Full tone: one thread."]
    ax.text(k + 1.5, m + 1.6, "\n".join(key + ["Numbers: the threads."] * bool(number)), va="top", fontsize=9)
    ax.set(xlim=(0, k + 1.5 + max(n, 9)), ylim=(m + n + 1.8, -1.2), aspect="equal")
    ax.set_title(title, fontsize=10)
    ax.axis("off")


def plain_params(m, n, k):
    "The values of `gemm.PARAMS` for `A @ B`, with row-major operands, no batch, no C and no split of K."
    shape, unused = (1, 1, m, n), (0, 0, 0, 0)
    a_strides, b_strides, out_strides = (0, 0, k, 0), (0, 0, 0, 1), (0, 0, n, 1)
    steps, split, offsets, factors = (k, 1, 1, n), (k, k, 0), (0, 0, 0, 0), (1.0, 0.0)
    return (*shape, *a_strides, *b_strides, *unused, *out_strides, *steps, *split, *offsets, *factors)
