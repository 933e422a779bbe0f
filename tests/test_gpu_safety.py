"""Uses that would abort the process, hang it or give wrong numbers if wgpu were called without care."""

import gc
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import wgpu
from conftest import DEFAULT_LIMITS, limited_device
from test_gpu_tensor import assert_same

import float_lab as fl
from float_lab import gpu
from float_lab.gpu.runtime import adapter as driver
from float_lab.gpu.runtime import device as runtime
from float_lab.gpu.runtime import transfer, wgpu_private


def run_script(source):
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(source)], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_one_device_for_all_calls():
    assert len({(gpu.tensor([i]) + 1).buffer.device for i in range(100)}) == 1


def test_the_baseline_device_has_default_limits_and_no_features():
    device = limited_device(small=False)
    assert not device.features
    assert {name: device.limits[name] for name in DEFAULT_LIMITS} == DEFAULT_LIMITS


def test_no_adapter_says_how_to_get_one(monkeypatch):
    monkeypatch.setattr(fl.settings, "adapter", "abacus")
    with pytest.raises(gpu.NoAdapterError, match="'abacus' matches none"):
        driver.choose_adapter()
    monkeypatch.setattr(wgpu.gpu, "enumerate_adapters_sync", list)
    with pytest.raises(gpu.NoAdapterError, match="mesa-vulkan-drivers"):
        gpu.list_adapters()


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 4, 4, 2)])
def test_empty_tensors(gpu_mode, shape):
    empty = np.zeros(shape, np.float32)
    t = gpu.tensor(empty)
    for result in t, t.copy(), t + 1, t * t, gpu.clamp(t, 0), t.unpack(2).pack(), t.T.T, gpu.record(abs_of, t)(t):
        assert_same(result, empty)
    assert_same(gpu.tensor(fl.quantize(empty, "mxfp4")), empty)
    assert_same(gpu.from_buffer(gpu.to_buffer(t), shape), empty)


def abs_of(x):
    return gpu.elementwise("abs(x)", x=x)


@pytest.mark.parametrize("make", [np.asarray, lambda x: fl.quantize(x, "bf16")])
def test_a_freed_tensor_raises_and_its_views_live_on(make):
    t = gpu.tensor(make(np.ones((2, 2))))
    view, pending = t.T, t + 1
    t.free()
    t.free()
    gpu.tensor(np.zeros((2, 2)))
    for use in gpu.Tensor.numpy, np.asarray, gpu.mixin, abs_of, gpu.to_buffer, lambda t: t[0], lambda t: t.T:
        with pytest.raises(ValueError, match="freed"):
            use(t)
    assert view.numpy().sum() == 4 and pending.numpy().sum() == 8


def test_a_buffer_that_died_in_a_cycle_is_reused():
    cycle = [gpu.tensor(np.ones(54_321))]
    cycle.append(cycle)
    key = cycle[0].buffer.key
    del cycle
    gc.collect()
    t = gpu.tensor(np.full(54_321, 2))
    assert t.buffer.key == key and (t + t).numpy().min() == 4


def test_threads_share_the_device():
    shared = gpu.tensor(np.arange(64))

    def work(seed):
        a = np.random.default_rng(seed).integers(0, 99, (1 + 400 * (seed % 2), 64)).astype(np.float32)
        for turn in range(25):
            result = replay(gpu.tensor(a)[-1]) + (gpu.tensor(a) + shared)
            if turn % 5 == 0:
                gpu.mixin(*[None] * (seed % 4), shared)
                gpu.empty_cache()
            assert_same(result, 4 * a[-1] + a + np.arange(64, dtype=np.float32))

    replay = gpu.record(lambda x: (x + x) + (x + x), shared)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(work, range(6)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.skipif(sys.platform == "win32", reason="no fork")
def test_a_forked_child_gets_an_error_and_the_parent_goes_on():
    output = run_script("""
        import os, signal
        from float_lab import gpu
        t = gpu.tensor([1, 2]) + 1
        if os.fork() == 0:
            signal.alarm(30)
            for use in t.numpy, t.copy, lambda: gpu.tensor([1]), gpu.memory, gpu.list_adapters:
                try:
                    use()
                except RuntimeError as error:
                    print("spawn" in str(error))
            print(t, flush=True)
            os._exit(0)  # as a worker of multiprocessing ends
        print(os.wait()[1], t.numpy())
    """)
    assert output.splitlines() == ["True"] * 5 + ["Tensor(shape=(2,))", "0 [2. 3.]"]


def test_past_the_buffer_limit_is_a_quick_error(gpu_mode):
    count = gpu.device().max_buffer // 4 + 1
    for make in lambda: gpu.tensor(1).broadcast_to(count) + 1, lambda: gpu.tensor(np.broadcast_to(np.int8(1), count)):
        with pytest.raises(MemoryError, match="buffer limit"):
            make()


def test_short_of_memory_the_cache_goes_first_and_then_an_error_comes(monkeypatch):
    device = gpu.device()
    gpu.empty_cache()
    kept, create = gpu.tensor([1, 2]) * 2, device.wgpu.create_buffer
    room = gpu.memory().in_use + (3 << 20)

    def create_within_room(size, usage):
        if sum(gpu.memory()[:2]) + size > room:
            raise wgpu.GPUOutOfMemoryError("Not enough memory left")
        return create(size=size, usage=usage)

    monkeypatch.setattr(device.wgpu, "create_buffer", create_within_room)
    device.allocate(2 << 20)
    held = device.allocate(3 << 19)
    with pytest.raises(MemoryError, match="out of memory"):
        device.allocate(2 << 20)
    del held
    assert kept.numpy().tolist() == [2, 4]


@pytest.mark.slow
def test_running_out_of_real_memory():
    output = run_script("""
        import resource
        from float_lab import gpu
        kept = gpu.tensor([1, 2]) * 2
        kept.numpy()
        if gpu.device().is_software:  # its memory is the host's
            now = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (now + (3 << 29),) * 2)
        held = []
        try:
            for _ in range(200):
                held.append(gpu.Tensor.empty((1 << 28,)))
        except MemoryError as error:
            print("out of memory" in str(error))
        held.clear()
        gpu.empty_cache()
        print((kept + 1).numpy())
    """)
    assert output.splitlines() == ["True", "[3. 5.]"]


def test_an_interrupt_or_an_invalid_command_loses_no_other_work(monkeypatch):
    def interrupted(*args):
        raise KeyboardInterrupt

    t = gpu.tensor([1, 2]) + 40
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(wgpu_private, "encode", interrupted)
        t.numpy()
    too_wide = gpu.Kernel("@compute @workgroup_size(1) fn main() { x[0][0] = 1; }", writes={"x": "array<u32, 999>"})
    too_wide(1, [gpu.device().allocate(4)])
    t = t + 1
    with pytest.raises(wgpu.GPUError):
        gpu.synchronize()
    assert t.numpy().tolist() == [42, 43]


def test_a_failed_upload_leaves_transfers_working():
    with pytest.raises(ZeroDivisionError):
        transfer.upload_with(1 << 20, lambda view, start: 1 / 0)
    for value in range(3):
        assert gpu.tensor(np.full(1 << 18, value)).numpy().max() == value


def test_a_grid_past_the_limit_on_each_axis(small_bindings):
    source = """@compute @workgroup_size(1) fn main(@builtin(workgroup_id) id: vec3<u32>) {
        atomicAdd(&visits[dot(id + params.first_group, params.steps.xyz)], params.one); }"""
    params = {"one": "u32", "steps": "vec4<u32>"}
    visits = transfer.upload(np.zeros(9 * 15 * 8 + 1, np.uint32))
    gpu.Kernel(source, writes={"visits": "atomic<u32>"}, params=params)((9, 15, 8), [visits], [1, 120, 8, 1, 0])
    assert transfer.download(visits).view(np.uint32).tolist() == [1] * 1080 + [0]
    with pytest.raises(ValueError, match="first_group"):
        gpu.Kernel("@compute @workgroup_size(1) fn main() {}")(8, [])


def test_more_than_65535_workgroups():
    count = 65_540 * 64
    assert_same(gpu.kernel("return f32(i);")(count), np.arange(count, dtype=np.float32))


def test_raw_kernels_are_checked(gpu_mode):
    main = "@compute @workgroup_size(1) fn main() { a[0] = 1.0; b[0].x = 2.0; out[0] = a[0] + b[0].x; }"
    half = gpu.device().limits["max-compute-workgroup-storage-size"] // 8
    memory = f"const N = {half}; var<workgroup> a: array<f32, N>; var<workgroup> b: array<vec4f, N / 4 + EXTRA>;"
    out = gpu.Tensor.empty((1,))
    gpu.Kernel(f"const EXTRA = 0; {memory} {main} // var<workgroup> old: f32;", writes={"out": "f32"})(1, [out.buffer])
    assert float(out) == 3
    with pytest.raises(ValueError, match="too much workgroup memory"):
        gpu.Kernel(f"const EXTRA = 1; {memory} {main}", writes={"out": "f32"})(1, [out.buffer])
    copy = gpu.Kernel("@compute @workgroup_size(1) fn main() { y[0] = x[0]; }", {"x": "f32"}, {"y": "f32"})
    with pytest.raises(ValueError, match="both its reads and its writes"):
        copy(1, [out.buffer, out.buffer])
    with pytest.raises(ValueError, match="takes 2 arrays"):
        copy(1, [out.buffer])
    with pytest.raises(TypeError, match="integer"):
        copy(1.5, [gpu.tensor(1).buffer, out.buffer])
    assert float(out + 1) == 4


@pytest.mark.slow
def test_memory_stays_flat_over_10000_mixed_ops():
    rng = np.random.default_rng(0)
    weight = gpu.tensor(fl.quantize(rng.normal(size=(32, 32)), "mxfp4"))
    replay = gpu.record(lambda row: gpu.clamp(row + row, -1, 1), np.zeros(32))
    ops = [
        lambda x: x + x[0],
        lambda x: gpu.clamp(x, -1, 1),
        lambda x: gpu.saxpy(rng.random(), x, rng.normal(size=32)),
        lambda x: x.unpack(3).pack(),
        lambda x: gpu.max_pool(x, (1, 1)),
        lambda x: x * replay(x[-1]),
        lambda x: gpu.tensor(x.numpy()),
        lambda x: gpu.tensor(rng.normal(size=(4 * rng.integers(1, 9), 32))),
        lambda x: gpu.sgemm(x, weight, alpha=0.1),
        lambda x: gpu.linear(x, weight),
    ]

    def after(count):
        x = gpu.tensor(np.ones((4, 32)))
        for choice in rng.integers(len(ops), size=count):
            x = ops[choice](x)
        del x
        gpu.synchronize()
        gc.collect()
        return gpu.memory(), sys.getallocatedblocks()

    gpu.empty_cache()
    (warm, warm_blocks), (last, last_blocks) = after(3_000), after(10_000)
    assert last.in_use == warm.in_use
    assert last.cached <= warm.cached + 20_000
    assert last_blocks - warm_blocks < 5_000


def test_idle_memory_is_bounded_when_no_size_repeats(monkeypatch):
    monkeypatch.setattr(runtime.Pool, "SPARE", 0)
    device = runtime.Device(gpu.device().wgpu)
    for step in range(200):
        device.allocate(int(1000 * 1.04**step))
        memory = device.pool.memory()
        assert memory.cached <= 2 * memory.peak
