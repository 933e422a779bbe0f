"""`gpu.upscale` beside torch on CUDA and a copy of as many bytes."""

from functools import partial

import numpy as np
import torch
from gpu_timing import copy_rate, cuda_seconds, gpu_seconds, rotation
from harness import report, save, wanted

from float_lab import gpu

HEADLINE = (4, 64, 256, 256)
TARGETS = {"nearest": 1.55, "bilinear": 2, "bicubic": 2.5}
CASES = {
    "2x": (HEADLINE, (512, 512)),
    "ragged": ((3, 17, 311, 423), (701, 999)),
    "video frame": ((1, 3, 1080, 1920), (2160, 3840)),
    "small planes": ((32, 256, 7, 7), (14, 14)),
    "down": ((4, 3, 1080, 1920), (224, 224)),
    "down, antialias": ((4, 3, 1080, 1920), (224, 224)),
    "2x, antialias": ((4, 16, 256, 256), (512, 512)),
    "transposed": ((4, 16, 256, 256), (512, 512)),
    "channels last": ((4, 64, 128, 128), (256, 256)),
    "thumbnail": ((1, 3, 32, 32), (64, 64)),
}
STORED_ORDER = {"transposed": (0, 1, 3, 2), "channels last": (0, 2, 3, 1)}


def bench(case, shape, size):
    order = STORED_ORDER.get(case, (0, 1, 2, 3))
    stored = np.random.default_rng(0).random([shape[axis] for axis in order], np.float32)
    back, antialias, cuda = np.argsort(order).tolist(), "antialias" in case, torch.cuda.is_available()
    first, first_peer = gpu.tensor(stored), torch.from_numpy(stored).to("cuda" if cuda else "cpu")
    copies = range(rotation(stored.nbytes, most=8))
    inputs = [(first.copy().permute(back),) for _ in copies]
    peer_inputs = [(first_peer.clone().permute(back),) for _ in copies]
    for mode in list(TARGETS)[antialias:]:
        ours = partial(gpu.upscale, shape=size, mode=mode, index_rule="torch", antialias=antialias)
        theirs = partial(torch.nn.functional.interpolate, size=size, mode=mode, antialias=antialias)
        result = ours(*inputs[0])
        # torch's own float32 positions are the larger error.
        np.testing.assert_allclose(result[-1, -1], theirs(*peer_inputs[0])[-1, -1].cpu(), atol=1e-3)
        moved = stored.nbytes + result.nbytes
        peers = {"copy": moved / copy_rate()}
        if cuda:
            peers["torch"] = cuda_seconds(theirs, peer_inputs, repeats=2)
        gpu_seconds(ours, inputs, repeats=10 if shape == HEADLINE else 1)  # the clocks fall while the host sets up
        label = f"{mode}, {case}: {'x'.join(map(str, shape))} to {size[0]}x{size[1]}"
        target = TARGETS[mode] if cuda and shape == HEADLINE else None
        report(
            "upscale", label, gpu_seconds(ours, inputs, 3), peers, against="torch" if cuda else "copy", target=target
        )


if __name__ == "__main__":
    for case, (shape, size) in CASES.items():
        if wanted(case):
            bench(case, shape, size)
            save("gpu_upscale", gpu.device().name)
