"""Each private call of wgpu, checked through the public API, so that a new wgpu cannot change one unnoticed."""

import re
from pathlib import Path

import numpy as np
import pytest
import wgpu

import float_lab
from float_lab import gpu
from float_lab.gpu.runtime import wgpu_private


@pytest.fixture
def raw():
    return gpu.device().wgpu


def run(raw, *commands):
    submission = wgpu_private.submit(raw, wgpu_private.encode(raw, commands))
    wgpu_private.wait(raw, submission)
    return submission


def test_write_copy_and_clear(raw):
    source, target = (raw.create_buffer(size=12, usage="COPY_SRC|COPY_DST") for _ in range(2))
    wgpu_private.write(raw, source, bytearray(b"aaaabbbbcccc"))
    first = run(raw, wgpu_private.Copy(source, 4, target, 0, 8), wgpu_private.Copy(None, 0, target, 0, 4))
    assert bytes(raw.queue.read_buffer(target)) == b"\0\0\0\0cccc\0\0\0\0"
    assert run(raw) > first


def test_unchecked_shader_bind_group_and_dispatch(raw):
    source = """@group(0) @binding(0) var<uniform> step: u32;
        @group(0) @binding(1) var<storage, read_write> out: array<u32>;
        @compute @workgroup_size(1) fn main(@builtin(workgroup_id) id: vec3<u32>) { out[id.y] += step; } // é"""
    kinds = [{"type": "uniform", "has_dynamic_offset": True}, {"type": "storage"}]
    entries = [{"binding": i, "visibility": "COMPUTE", "buffer": kind} for i, kind in enumerate(kinds)]
    layout = raw.create_bind_group_layout(entries=entries)
    pipeline = raw.create_compute_pipeline(
        layout=raw.create_pipeline_layout(bind_group_layouts=[layout]),
        compute={"module": wgpu_private.unchecked_shader(raw, source)},
    )
    steps = raw.create_buffer_with_data(data=np.arange(1, 129, dtype=np.uint32), usage="UNIFORM")
    out = raw.create_buffer(size=264, usage="STORAGE|COPY_SRC")
    group = wgpu_private.bind_group(raw, layout, [(steps, 0, 16), (out, 256, 8)])
    run(
        raw,
        wgpu_private.Dispatch(pipeline, group, 0, (1, 2, 1)),
        wgpu_private.Dispatch(pipeline, group, 256, (1, 1, 1)),
    )
    assert np.frombuffer(raw.queue.read_buffer(out), np.uint32)[63:].tolist() == [0, 66, 1]


def test_mapping_both_ways(raw):
    up, down = (raw.create_buffer(size=8, usage=usage) for usage in ("MAP_WRITE|COPY_SRC", "MAP_READ|COPY_DST"))
    for turn in range(2):
        wgpu_private.Mapping(up).bytes()[:] = np.arange(8) + turn
        wgpu_private.unmap(up)
        submission = wgpu_private.submit(raw, wgpu_private.encode(raw, [wgpu_private.Copy(up, 0, down, 0, 8)]))
        assert wgpu_private.Mapping(down, submission).bytes().tolist() == list(range(turn, turn + 8))
        wgpu_private.unmap(down)


def test_the_device_is_idle_only_when_its_work_is_done(raw):
    x, down = gpu.ones((256, 256)), raw.create_buffer(size=4, usage="MAP_READ|COPY_DST")
    for _ in range(3):
        gpu.device().enqueue(wgpu_private.Copy((x @ x @ x).buffer.raw, 0, down, 0, 4))
        mapping = wgpu_private.Mapping(down, gpu.device().flush())
        while not wgpu_private.is_idle(raw):
            pass
        assert mapping.status and mapping.bytes().view(np.float32) == 256**2
        wgpu_private.unmap(down)


def test_errors_are_exceptions(raw):
    small = raw.create_buffer(size=4, usage="COPY_DST")
    assert wgpu_private.is_valid(raw, wgpu_private.Copy(None, 0, small, 0, 4))
    assert not wgpu_private.is_valid(raw, wgpu_private.Copy(None, 0, small, 0, 8))
    with pytest.raises(wgpu.GPUError):
        wgpu_private.unchecked_shader(raw, "fn broken(")


def test_device_of(raw):
    assert wgpu_private.device_of(raw.create_buffer(size=4, usage="STORAGE")) is raw
    assert wgpu_private.device_of(raw.create_texture(size=(1, 1, 1), format="r32float", usage="COPY_SRC")) is raw


def test_no_other_module_uses_private_calls():
    private = re.compile(r"wgpu\.backends|\._internal\b|\._experimental|\._poll")
    users = [p.name for p in Path(float_lab.__file__).parent.rglob("*.py") if private.search(p.read_text("utf-8"))]
    assert users == ["wgpu_private.py"]
