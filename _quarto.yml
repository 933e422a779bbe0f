# `make docs` copies this file and the prepared notebooks to _proc/pages/, so paths are relative to nbs/.
project:
  type: website

execute:
  enabled: false

format:
  html:
    theme: [default, theme.scss]
    highlight-style: github
    toc: true
    code-overflow: scroll
    # MathML needs no script from the network.
    html-math-method: mathml
    html-table-processing: none
    notebook-links: false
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
  navbar:
    left:
      - { text: Guides, href: guides/00_tutorial.ipynb }
      - { text: Formats, href: formats/index.ipynb }
      - { text: CPU, href: quant/00_index.ipynb }
      - { text: Files, href: files/00_index.ipynb }
      - { text: GPU, href: gpu/00_index.ipynb }
      - { text: Tools, href: tools/00_index.ipynb }
      - { text: Benchmarks, href: benchmarks/00_benchmarks.ipynb }
      - { text: API, href: reference/float_lab.md }
  # One sidebar for each tab. Quarto's time for a page grows with the length of its sidebar.
  sidebar:
    - title: Guides
      style: docked
      contents: [{ text: Home, href: index.ipynb }, { auto: guides/*.ipynb }]
    - title: Formats
      contents:
        - { section: Unscaled formats, contents: formats/*.ipynb }
        - { section: Scaled schemes, contents: schemes/*.ipynb }
    - title: CPU
      contents:
        - { section: Quantising, contents: quant/*.ipynb }
        - { section: Compiled loops, contents: cpu/*.ipynb }
        - { section: Core, contents: core/*.ipynb }
    - title: Files
      contents:
        - { section: Any file, contents: files/*.ipynb }
        - { section: Types of file, contents: files/types/*.ipynb }
        - { section: GGUF models, contents: files/gguf/*.ipynb }
        - { section: ONNX models, contents: files/onnx/*.ipynb }
        - { section: Quantised checkpoints, contents: checkpoints/*.ipynb }
        - { section: Families of checkpoints, contents: checkpoints/families/*.ipynb }
        - { section: Fields within a bound, contents: fields/*.ipynb }
        - { section: Conversion, contents: conversion/*.ipynb }
        - { section: Differences, contents: differences/*.ipynb }
        - { section: Shared by all types, contents: storage/*.ipynb }
        - hdf5/00_index.ipynb
        - { section: HDF5 datatypes, contents: hdf5/datatypes/*.ipynb }
        - { section: HDF5 bytes and filters, contents: hdf5/raw/*.ipynb }
        - { section: Reading HDF5, contents: hdf5/read/*.ipynb }
        - { section: Writing HDF5, contents: hdf5/write/*.ipynb }
    - title: GPU
      contents:
        - gpu/00_index.ipynb
        - { section: Tensors, contents: gpu/tensors/*.ipynb }
        - { section: Operations, contents: gpu/ops/*.ipynb }
        - { section: Matrix products, contents: gpu/matmul/*.ipynb }
        - { section: Neural networks, contents: gpu/nn/*.ipynb }
        - { section: Quantising, contents: gpu/codec/*.ipynb }
        - { section: Resizing, contents: gpu/resize/*.ipynb }
        - { section: In and out, contents: gpu/io/*.ipynb }
        - { section: Shader text, contents: gpu/wgsl/*.ipynb }
        - { section: Runtime, contents: gpu/runtime/*.ipynb }
    - title: Tools
      contents:
        - { section: Tools, contents: tools/*.ipynb }
        - { section: torch models, contents: models/*.ipynb }
        - { section: Display, contents: display/*.ipynb }
    - title: Benchmarks
      contents: benchmarks/*.ipynb
    - title: API
      contents: reference/*.md
