"""One token through a whole decoder with 4-bit weights, beside torch on CUDA, by the wall clock.

Every token's result is downloaded. Either the host waits for it before it starts the next token, or the result feeds
the next token on the GPU, as in generating text, and is awaited once that token has been queued. Both sides join the
weights of q, k and v, and of gate and up, and neither has an output head. torch has bf16 activations and a bf16
cache; ours are float32.
"""

import time
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from gpu_timing import CUDA, SOFTWARE, gpu_group, repeated_rows
from harness import run, seconds

import float_lab as fl
from float_lab import gpu
from float_lab.gpu.runtime.transfer import duplicate
from float_lab.gpu.tensors import shortcuts

rng, PERIOD, EPS = np.random.default_rng(0), 127, 1e-5
TOKENS = 41  # that we generate, each with a longer cache; torch's cache stays at the first length


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int
    key_heads: int
    size: int
    inner: int

    @property
    def weights(self):
        projected = (self.heads + 2 * self.key_heads) * self.size
        inner = [(2 * self.inner, self.width), (self.width, self.inner)]
        return [(projected, self.width), (self.width, self.heads * self.size), *inner]


LLAMA = Shape(32, 4096, 32, 8, 128, 14336)
CASES = [
    ("Llama 3 8B", LLAMA, 1024),
    ("Llama 3 8B", LLAMA, 7001),
    ("Qwen 2.5 7B", Shape(28, 3584, 28, 4, 128, 18944), 2500),
    ("Llama 3.2 1B", Shape(16, 2048, 32, 8, 64, 8192), 600),
    ("Mistral Small 24B", Shape(40, 5120, 32, 8, 128, 32768), 3333),
    ("Phi-3 mini", Shape(32, 3072, 32, 32, 96, 8192), 900),
]


@cache
def weight(n, k):
    """A q4_0 weight on the GPU, and the values of the rows that it repeats, which no kernel can exploit."""
    few = fl.quantize(rng.standard_normal((PERIOD, k), np.float32) / k**0.5, "q4_0")
    return gpu.tensor(repeated_rows(few, n)), few.dequantize()


def our_layer(s, x, cos, sin, weights, norm, kv_cache):
    heads = gpu.linear(x, weights[0], norm=norm, eps=EPS).reshape(-1, 1, s.size)
    q, k, v = heads[: s.heads], heads[s.heads : -s.key_heads], heads[-s.key_heads :]
    attended = gpu.attention(q, k, v, causal=True, cache=kv_cache, rotary=(cos, sin))
    x = gpu.linear(attended.reshape(1, -1), weights[1], residual=x)
    return gpu.linear(gpu.linear(x, weights[2], norm=norm, eps=EPS, gate="silu"), weights[3], residual=x)


def torch_layer(s, x, cos, sin, weights, norm, keys, values, linear):
    heads = linear(F.rms_norm(x, norm.shape, norm, EPS), weights[0]).reshape(1, -1, 1, s.size)
    first, second = heads[:, : -s.key_heads].chunk(2, -1)
    turned = torch.addcmul(heads[:, : -s.key_heads] * cos, torch.cat([second, first], -1), sin)
    keys[:, :, -1:], values[:, :, -1:] = turned[:, s.heads :], heads[:, -s.key_heads :]
    attended = F.scaled_dot_product_attention(turned[:, : s.heads], keys, values, enable_gqa=True)
    x = x + linear(attended.reshape(1, -1), weights[1])
    gate, up = linear(F.rms_norm(x, norm.shape, norm, EPS), weights[2]).chunk(2, -1)
    return x + linear(F.silu(gate) * up, weights[3])


class Decoder:
    def __init__(self, s, context):
        self.shape, self.context = s, context
        self.x, self.norm = rng.standard_normal((2, 1, s.width), np.float32)
        self.history = rng.standard_normal((2, s.key_heads, context + 1, s.size), np.float32)
        self.angles = np.float32(context * 500_000.0 ** -np.linspace(0, 1, s.size // 2, endpoint=False))
        self.on_gpu, history = (gpu.tensor(self.norm[0]), gpu.tensor(self.angles / context)), gpu.tensor(self.history)
        self.caches = [gpu.KVCache(context + TOKENS) for _ in range(s.layers)]
        for each in self.caches:
            each.append(*history[:, :, :-1])
        self.weights = [
            [
                gpu.PackedTensor(w.layout, {name: duplicate(part) for name, part in w.parts.items()})
                for w, _ in (weight(*shape) for shape in s.weights)
            ]
            for _ in range(s.layers)
        ]

    def step(self, x, position, layers=None):
        norm, speeds = self.on_gpu
        angles = gpu.tensor(position) * speeds
        cos, sin, x = gpu.cos(angles), gpu.sin(angles), gpu.tensor(x)
        for weights, kv_cache in zip(self.weights[:layers], self.caches, strict=False):
            x = our_layer(self.shape, x, cos, sin, weights, norm, kv_cache)
        return x

    def token(self, step):
        y = step(self.x, [self.context]).numpy()
        for each in self.caches:
            each.truncate(self.context)
        return y

    def token_seconds(self, step, overlapped=False):
        shortcuts.known.clear()  # every length must be met for the first time
        ends, y = [], gpu.tensor(self.x)
        for position in range(self.context, self.context + TOKENS):
            if overlapped:
                arrived, y = y.fetch(), step(y, [position])
                arrived()
            else:
                step(self.x, [position]).numpy()
            ends.append(time.perf_counter())
        assert np.isfinite(y.numpy()).all()
        for each in self.caches:
            each.truncate(self.context)
        return float(np.median(np.diff(ends)))

    def torch_operands(self, **options):
        cos, sin = np.cos(self.angles), np.sin(self.angles)
        arrays = self.x, np.r_[cos, cos], np.r_[-sin, sin], self.norm[0], *self.history[:, None]
        return [torch.tensor(array).to(**options) for array in arrays]

    def check(self, replay):
        """Two layers agree with torch in float32 on the decoded weights, and the replay agrees with the loop."""
        x, cos, sin, *rest = self.torch_operands(dtype=torch.float32)

        def linear(x, shape):
            return (x @ torch.tensor(weight(*shape)[1]).T)[:, np.arange(shape[0]) % PERIOD]

        for _ in range(2):
            x = torch_layer(self.shape, x, cos, sin, self.shape.weights, *rest, linear)
        assert abs(self.token(lambda *given: self.step(*given, layers=2)) - x.numpy()).max() < 1e-3
        assert np.array_equal(self.token(replay), self.token(self.step))


def torch_seconds(decoder):
    """The time of a token in a Python loop, as a CUDA graph, and as a graph of what `torch.compile` makes."""
    s, options = decoder.shape, dict(device="cuda", dtype=torch.bfloat16)
    x, cos, sin, norm, keys, values = decoder.torch_operands(**options)

    def packed(n, k):
        codes = torch.randint(0, 256, (n, k // 2), dtype=torch.uint8, device="cuda")
        return torch._convert_weight_to_int4pack(codes, 8), torch.randn((k // 32, n, 2), **options) / k

    layers = [([packed(*shape) for shape in s.weights], norm, keys.clone(), values.clone()) for _ in range(s.layers)]
    host = x.cpu().pin_memory()

    def linear(x, w):
        return torch._weight_int4pack_mm(x, w[0], 32, w[1])

    def step(layer):
        y = x
        for each in layers:
            y = layer(s, y, cos, sin, *each, linear)
        return y

    def timed(token):
        return seconds(lambda: (x.copy_(host, non_blocking=True), token().cpu()))

    def graphed(layer):
        step(layer)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = step(layer)

        def overlapped():
            host.copy_(y, non_blocking=True)
            (arrived := torch.cuda.Event()).record()
            graph.replay()
            arrived.synchronize()

        return seconds(overlapped), timed(lambda: graph.replay() or y)

    compiled = torch.compile(torch_layer, dynamic=False, fullgraph=True)
    graphs = {"torch, CUDA graph": graphed(torch_layer), "torch, compiled CUDA graph": graphed(compiled)}
    loop = {"torch": timed(lambda: step(torch_layer))}
    return [*({name: times[i] for name, times in graphs.items()} for i in (0, 1)), loop]


def tokens():
    ways = ["replayed and overlapped", "replayed and awaited", "in a Python loop"]
    groups = [gpu_group("network", f"A decoder's token, {way}") for way in ways]
    for name, shape, context in CASES:
        decoder = Decoder(shape._replace(layers=2) if SOFTWARE else shape, context)
        replay = gpu.record(decoder.step, decoder.x, [0])
        decoder.check(replay)
        with torch.no_grad():
            peers = torch_seconds(decoder) if CUDA else [{}] * 3
        ours = [decoder.token_seconds(*way) for way in [(replay, True), (replay, False), (decoder.step, False)]]
        for group, spent, theirs in zip(groups, ours, peers, strict=True):
            group.add(f"{name}, {context:,} cached tokens", {"float_lab": spent} | theirs)


if __name__ == "__main__":
    run(tokens)
