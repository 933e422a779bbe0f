"""`gpu.linear` with one row, on a 14336 x 4096 weight in every format, beside a plain copy of as many bytes."""

from gpu_timing import copy_rate
from harness import report, save, wanted
from linear_support import Weight

import float_lab as fl
from float_lab import gpu

for fmt in [*fl.list_formats(), fl.Format(4, 6), fl.Format(2, 2)]:
    if wanted(fmt.name) and not fmt.name.endswith("_ceil"):  # those run the same kernels as their twins
        w = Weight(14336, 4096, fmt)
        copy = {"copy": w.q.nbytes / copy_rate()}
        report("one row, any format", fmt.name, w.seconds(1), copy, target=0.6, work=w.q.nbytes / 1e9, unit="GB/s")

save("gpu_linear_formats", gpu.device().name)
