# `make docs` writes each page to _proc/pages/ as Markdown, beside a copy of this file. nbs/_site/pages.py names them.
project:
  type: website

# nbs/_site/search_index.py writes the index.
search: false

format:
  html:
    theme: [default, theme.scss]
    highlight-style: github
    toc: true
    code-overflow: scroll
    # MathML needs no script from the network.
    html-math-method: mathml
    html-table-processing: none
    include-after-body: search.html
    grid:
      sidebar-width: 260px
      body-width: 920px
      margin-width: 200px

website:
  title: float_lab
  page-navigation: true
  search:
    location: navbar
    type: overlay
    show-item-context: root
    limit: 30
  navbar:
    pinned: true
    left:
      - { text: Guides, href: guides/00_tutorial.md }
      - { text: Formats, href: formats/index.md }
      - { text: API, href: reference/float_lab.md }
      - { text: Benchmarks, href: benchmarks/00_benchmarks.md }
      - { text: Internals, href: contributing.md }
  # One sidebar for each tab.
  sidebar:
    - title: Guides
      style: docked
      contents:
        - { text: Home, href: index.md }
        - guides/00_tutorial.md
        - section: Shrink a data set
          contents:
            - guides/09_fields.md
            - guides/04_hdf5.md
        - section: Quantise a model
          contents:
            - guides/07_model.md
            - guides/12_calibration.md
            - guides/03_convert.md
        - section: Explore a format
          contents:
            - guides/01_choosing.md
            - guides/02_designing.md
        - section: Compute on the GPU
          contents:
            - guides/11_gpu.md
            - guides/10_decoder.md
            - guides/06_own_kernel.md
            - guides/08_fast_sgemm.md
        - section: Look up
          contents:
            - guides/limits.md
            - guides/glossary.md
            - guides/05_file_layout.md
            - changelog.md
    - title: Formats
      contents:
        - { text: Overview, href: formats/index.md }
        - section: Unscaled formats
          contents:
            - formats/00_ieee.md
            - formats/01_bfloat.md
            - formats/02_tensorfloat.md
            - formats/03_float24.md
            - formats/04_fp8.md
            - formats/05_fp8_variants.md
            - formats/06_fp6_fp4.md
            - formats/07_e8m0.md
            - formats/08_p3109.md
        - section: Scaled schemes
          contents:
            - { text: Overview, href: schemes/00_index.md }
            - schemes/02_mx.md
            - schemes/03_nvfp4.md
            - schemes/04_scaled_fp8.md
            - schemes/05_integer_blocks.md
            - schemes/08_code_books.md
            - schemes/09_block_matrices.md
            - schemes/10_two_levels.md
        - section: How they are defined
          contents:
            - formats/09_integer.md
            - formats/10_names.md
            - schemes/01_scheme.md
            - schemes/06_lookup.md
            - schemes/07_layout.md
    - title: API
      contents: reference/*.md
    - title: Benchmarks
      contents: benchmarks/*.md
    - title: Internals
      contents:
        - contributing.md
        - section: Numbers
          contents:
            - internals/core.md
            - internals/cpu.md
            - internals/quant.md
        - section: Files
          contents:
            - internals/storage.md
            - internals/files.md
            - internals/files.types.md
            - internals/files.gguf.md
            - internals/files.onnx.md
            - internals/checkpoints.md
            - internals/checkpoints.families.md
        - section: HDF5
          contents:
            - internals/hdf5.md
            - internals/hdf5.datatypes.md
            - internals/hdf5.raw.md
            - internals/hdf5.read.md
            - internals/hdf5.write.md
        - section: Whole files and models
          contents:
            - internals/fields.md
            - internals/conversion.md
            - internals/differences.md
            - internals/models.md
        - section: GPU
          contents:
            - internals/gpu.md
            - internals/gpu.runtime.md
            - internals/gpu.wgsl.md
            - internals/gpu.tensors.md
            - internals/gpu.ops.md
            - internals/gpu.codec.md
            - internals/gpu.matmul.md
            - internals/gpu.nn.md
            - internals/gpu.resize.md
            - internals/gpu.io.md
        - section: Showing things
          contents:
            - internals/tools.md
            - internals/display.md
