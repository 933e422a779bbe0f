"""Low-precision numbers: choose a format, store it in HDF5, compute on it through WebGPU.

The help of many functions refers to these terms.

format
: A *format* is a floating-point bit layout. A *scheme* stores narrow elements in blocks that share a scale. An argument
  that takes either accepts:

  - a name from `list_formats`, in any letter case, such as `"bf16"`, `"e4m3fn"`, `"mxfp4"`, `"nvfp4"` or `"q4_k"`;
  - a layout that you make up: `"e5m7"` has 5 exponent bits and 7 mantissa bits, and `"ue5m3b20fn"` is unsigned, with
    a bias of 20 and no infinity. P3109's names, such as `"binary8p4"`, work too;
  - a scheme that you make up: `"int3"`, `"int4_asym_block64"`, `"int8_row"`, `"e5m2_tensor"`, `"fp8_block64x64"`;
  - a NumPy, ml_dtypes or torch dtype, such as `np.float16`;
  - a `Format` or a `Scheme`, or the text of its `spec`.

array
: Real numbers, as a NumPy array of any type, order and strides, a number, nested lists, a torch tensor on any device,
  a `Quantized`, a lazy array, or anything else that `np.asarray` takes. Masked values are a `ValueError`: fill them
  first. Text and complex numbers are a `TypeError`.

lazy array
: An array that stays in its file. Indexing it as in NumPy reads only what is asked for, and gives decoded values.
  `np.asarray` decodes all of it, and its method `load()` reads it without unpacking it. It has `shape`, `dtype`,
  `ndim`, `size`, `attrs`, and a `format`, which is None for a NumPy type. It can be read only while its file is open.

file types
: A file is read according to its contents, and written according to its suffix.

  - HDF5: `.h5`, `.hdf5`, `.hdf`, `.he5`, or the suffix of an HDF5 source, such as `.nwb`. It holds every format and
    scheme.
  - netCDF-4: `.nc` or `.nc4`. It holds a format as plain floats. Other readers see a scheme as codes and scales.
  - safetensors: `.safetensors`, or `.safetensors.index.json` for shards. It holds fp64, fp32, fp16, bf16, FP8, FP6 and
    FP4.
  - A Hugging Face folder, written from a source that has a `config.json`. It also holds integer, FP8, NVFP4 and MX
    schemes.
  - GGUF: `.gguf`, written from a source that has GGUF's metadata, with the extra `gguf`. It holds llama.cpp's schemes.
  - ONNX: `.onnx`, written from an ONNX model. It holds floats and integer blocks, and needs the extra `onnx`.
  - NumPy: `.npz`, or `.npy` for one array. It holds NumPy's own types.
  - netCDF-3 and Zarr are only read, with the extra `xarray`.

patterns
: One string or a list of them. Each is a tensor's name, a prefix up to a dot or a slash, as `"layers.0"` is of
  `"layers.0.weight"`, or a wildcard such as `"*.bias"`. There `*` is any text, `?` is any one character, and `[0-3]` is
  one of a set. Letter case counts. A pattern that matches no tensor is a `ValueError`.

SNR
: The signal-to-noise ratio in decibels: 20 log10 of the root mean square (RMS) of the values over that of their errors.
  Higher is better, and one more mantissa bit adds about 6 dB.

flushed
: A value is flushed if it is not zero, but so small that it is rounded to zero.

These arguments mean the same wherever a function does not say otherwise.

fmt
: a [format] or a scaled scheme

rounding
: `"nearest_even"` or `"nearest_away"` (from zero), which differ only in ties; `"toward_zero"`, `"up"` or `"down"`;
  `"odd"`, to the neighbour whose code is odd; or `"stochastic"`, which is right on average. None is `"nearest_even"`,
  but `"nearest_away"` for blocks of unsigned integers, such as int4 and q4_0.

saturate
: clamp a value that is past the format's range to the nearest finite one, instead of raising `QuantizeError`

seed
: for stochastic rounding: a whole number, which gives the same result each time, or a NumPy `Generator`, which
  advances. None gives a new result each time.

overwrite
: replace a file that exists, instead of raising `FileExistsError`

follow_external
: let an HDF5 file's external links, external storage and virtual datasets lead to other files. Allow it only for a file
  that you trust, since it can name any file that you may read.

progress
: whether to show a progress bar, in a terminal or a notebook. By default only a notebook gets one, for a job that
  takes over half a second.

compress
: for HDF5 and netCDF: `"gzip"`, `"szip"`, `"zstd"` (with the extra `plugins`) or `"none"`. By default nothing is
  compressed but a format in a `.nc` file, which is stored as float32 or float64 under gzip.

gzip
: for HDF5 and netCDF: compress with gzip at this level, from 1 (fastest) to 9 (smallest)

shuffle
: for HDF5 and netCDF: group the bytes of the values by significance, so that they compress better. By default that is
  done before gzip and zstd.

checksum
: for HDF5 and netCDF: store a Fletcher-32 checksum with each chunk, by which every reader detects damage

nbit
: for HDF5: leave out the padding bits of a format that does not fill whole bytes. By default that is done unless the
  data is compressed.

shard_size
: for sharded safetensors and Hugging Face folders: the most in one file, in bytes or as text such as `"2GB"` or
  `"500MiB"`. The default is 5 GB.

ax
: the matplotlib axes to draw in; by default those of a new figure
"""

from .display.help import attach

# The public names are listed in __init__.pyi. Each is imported on first use.
__getattr__, __dir__, __all__ = attach(__name__, __file__)
