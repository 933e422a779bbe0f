"""Fixtures that run GPU tests on devices with fewer means than the adapter has, and a browser."""

import shutil
import sys
from functools import cache

import pytest

# What WebGPU guarantees, for the limits that compute kernels meet.
DEFAULT_LIMITS = {
    "max-bind-groups": 4,
    "max-buffer-size": 256 << 20,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroup-size-y": 256,
    "max-compute-workgroup-size-z": 64,
    "max-compute-workgroup-storage-size": 16384,
    "max-compute-workgroups-per-dimension": 65535,
    "max-dynamic-uniform-buffers-per-pipeline-layout": 8,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-storage-buffers-per-shader-stage": 8,
    "max-texture-dimension-2d": 8192,
    "max-uniform-buffer-binding-size": 65536,
    "min-storage-buffer-offset-alignment": 256,
    "min-uniform-buffer-offset-alignment": 256,
}
SMALL_LIMITS = {"max-storage-buffer-binding-size": 64 << 10, "max-compute-workgroups-per-dimension": 7}


@cache
def limited_device(small):
    from float_lab.gpu.runtime.adapter import choose_adapter
    from float_lab.gpu.runtime.device import Device

    limits = DEFAULT_LIMITS | (SMALL_LIMITS if small else {})
    return Device(choose_adapter().request_device_sync(required_limits=limits), always_check=True)


@pytest.fixture(autouse=True)
def same_numbers_in_any_order():
    """Several modules draw from one generator, so a test's data would depend on the tests before it."""
    if module := sys.modules.get("test_gpu_arrays"):
        module.rng.bit_generator.state = type(module.rng.bit_generator)(0).state


@pytest.fixture(params=["native", "baseline"])
def gpu_mode(request):
    """Run a test on the usual device, then with default limits, no optional features and all run-time checks."""
    from float_lab import gpu

    with gpu.use_device(gpu.device() if request.param == "native" else limited_device(small=False)):
        yield request.param


@pytest.fixture
def small_bindings():
    """The baseline device with 64 KiB bindings and 7 workgroups an axis, so that small inputs are split."""
    from float_lab import gpu

    with gpu.use_device(limited_device(small=True)):
        yield gpu.device()


@pytest.fixture(scope="module")
def chromium():
    """The system's Chromium, or else Playwright's. `make browser` installs one."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))
