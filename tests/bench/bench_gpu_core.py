"""Transfers, small ops, replay and the element-wise kernels, beside torch on CUDA and plain wgpu."""

import numpy as np
from gpu_timing import copy_rate, cuda_seconds, gpu_seconds, wall_seconds
from harness import report, save, seconds, wanted

from float_lab import gpu

try:
    import torch
except ImportError:
    torch = None
CUDA = torch is not None and torch.cuda.is_available()
device = gpu.device()
LARGE = 1 << (22 if device.is_software else 27)
rng = np.random.default_rng(0)


def random(*shape):
    return np.resize(rng.standard_normal(1_000_003, np.float32), shape)


def plain_wgpu_transfers(x):
    queue, buffer = device.wgpu.queue, device.wgpu.create_buffer(size=x.nbytes, usage="COPY_SRC|COPY_DST")
    up = seconds(lambda: (queue.write_buffer(buffer, 0, x), queue.submit([]), gpu.synchronize()), 0.05)
    return {"plain wgpu": up}, {"plain wgpu": seconds(lambda: queue.read_buffer(buffer), 0.05)}


def transfers():
    side = 1 << (LARGE.bit_length() - 1) // 2
    cases = {
        f"{LARGE >> 20} M values": (random(LARGE), True),
        "1 M values": (random(1 << 20), False),
        "100 values": (random(100), False),
        f"{side} x {side}, transposed": (random(side, side).T, False),
        f"{LARGE >> 22} M values of float64": (random(LARGE // 4).astype(np.float64), False),
    }
    for case, (x, has_target) in cases.items():
        t = gpu.tensor(x)
        assert np.array_equal(t, x)
        rate = dict(work=t.nbytes / 1e9, unit="GB/s") if x.size > 100 else {}
        up, down = plain_wgpu_transfers(x) if x.size <= 1 << 20 else ({}, {})
        if CUDA:
            host = torch.from_numpy(x)
            there = host.to("cuda", torch.float32)
            up["torch"] = seconds(lambda: (host.to("cuda", torch.float32), torch.cuda.synchronize()), 0.1)  # noqa: B023
            down["torch"] = seconds(there.cpu, 0.1, least=2)
        ours = seconds(lambda: (gpu.tensor(x), gpu.synchronize()), 0.2)  # noqa: B023
        report("upload", case, ours, up, target=4 if has_target and CUDA else None, **rate)
        if x.flags.c_contiguous and x.dtype == np.float32:
            report("download", case, seconds(t.numpy, 0.2), down, target=10 if has_target and CUDA else None, **rate)


def plain_wgpu_op():
    """One dispatch and its submission through wgpu's public API, with everything made beforehand."""
    raw = device.wgpu
    source = """@group(0) @binding(0) var<storage, read_write> x: array<f32>;
        @compute @workgroup_size(128) fn main(@builtin(local_invocation_index) i: u32) { x[i] += 1.0; }"""
    pipeline = raw.create_compute_pipeline(layout="auto", compute={"module": raw.create_shader_module(code=source)})
    entry = {"binding": 0, "resource": raw.create_buffer(size=512, usage="STORAGE")}
    group = raw.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=[entry])

    def op():
        encoder = raw.create_command_encoder()
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, group)
        compute.dispatch_workgroups(1)
        compute.end()
        raw.queue.submit([encoder.finish()])

    return op


def small_ops():
    a = random(10, 10)
    x = gpu.tensor(a)
    peers = {"plain wgpu": wall_seconds(plain_wgpu_op())}
    if CUDA:
        there = torch.from_numpy(a).cuda()
        peers["torch"] = seconds(lambda: [there + there for _ in range(200)] and torch.cuda.synchronize(), 0.05) / 200
    ops = {
        "x + y": (lambda: x + x, a + a),
        "saxpy": (lambda: gpu.saxpy(2.0, x, x), 3 * a),
        "x.T * y[0]": (lambda: x.T * x[0], a.T * a[0]),
        "max_pool": (lambda: gpu.max_pool(x, 2), a.reshape(5, 2, 5, 2).max((1, 3))),
    }
    for case, (op, expected) in ops.items():
        assert np.allclose(op(), expected)
        report("small op", f"{case}, 100 values", wall_seconds(op), peers | {"40 us": 40e-6}, against="40 us", target=1)
    for length in 100, 10:

        def chain(t, length=length):
            for _ in range(length):
                t = gpu.saxpy(0.5, t, x)
            return t

        replay = gpu.record(chain, x)
        assert np.array_equal(replay(x), chain(x))
        each = wall_seconds(replay, [(x,)]) / length
        report("small op", f"replayed, chain of {length}", each, peers | {"10 us": 10e-6}, against="10 us", target=1)


def elementwise():
    side = 1 << (LARGE.bit_length() - 1) // 2
    a = random(side, side)
    hwc = (side // 8, side // 8, 64)

    def pool(size, stride):
        def on_torch(x, _):
            return torch.nn.functional.max_pool2d(x.reshape(hwc).permute(2, 0, 1)[None], size, stride)[0].permute(
                1, 2, 0
            )

        return lambda x, _: gpu.max_pool(x.reshape(hwc), size, stride), on_torch, 1 + 1 / stride**2

    # Our op, torch's if it is written otherwise, and how many matrices' worth of bytes must move.
    cases = {
        "x + y": (lambda x, y: x + y, None, 3),
        "x * row": (lambda x, y: x * y[0], None, 2),
        "x * column": (lambda x, y: x * y[:, :1], None, 2),
        "x + y.T": (lambda x, y: x + y.T, None, 3),
        "transposed copy": (lambda x, _: x.T.copy(), lambda x, _: x.T.contiguous(), 2),
        "ragged slices": (lambda x, y: x[1:, 1:] - y[:-1, :-1], None, 3),
        "clamp": (lambda x, _: gpu.clamp(x, -1, 1), lambda x, _: x.clamp(-1, 1), 2),
        "max_pool 2, stride 2": pool(2, 2),
        "max_pool 3, stride 2": pool(3, 2),
    }
    ours = gpu.tensor(a), gpu.tensor(a[::-1])
    theirs = [torch.from_numpy(t.numpy()).to("cuda" if CUDA else "cpu") for t in ours] if torch else None
    for case, (op, on_torch, matrices) in cases.items():
        on_torch, nbytes = on_torch or op, matrices * a.nbytes
        if torch:
            assert np.array_equal(op(*ours)[::61], on_torch(*theirs)[::61].cpu())
        peers = {"copy": nbytes / copy_rate()} | ({"torch": cuda_seconds(on_torch, [theirs])} if CUDA else {})
        case = f"{case}, {side} x {side}"
        report("element-wise", case, gpu_seconds(op, [ours], 3), peers, against="copy", work=nbytes / 1e9, unit="GB/s")


if __name__ == "__main__":
    print(device.name)
    for group in small_ops, elementwise, transfers:
        if wanted(group.__name__):
            group()
    save("gpu_core", device.name)
