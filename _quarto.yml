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
      - { text: Formats, href: formats/00_ieee.ipynb }
      - { text: CPU, href: core/07_format.ipynb }
      - { text: Files, href: files/04_opening.ipynb }
      - { text: GPU, href: gpu/tensors/03_tensor.ipynb }
      - { text: Tools, href: tools/03_plots_format.ipynb }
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
        - section: Scaled schemes
          contents: [schemes/01_scheme.ipynb, schemes/02_mx.ipynb, schemes/03_nvfp4.ipynb, schemes/04_scaled_fp8.ipynb, schemes/05_integer_blocks.ipynb]
    - title: CPU
      contents:
        - { section: Core, contents: core/*.ipynb }
        - { section: Quantising, contents: quant/*.ipynb }
    - title: Files
      contents:
        - { section: Any file, contents: files/*.ipynb }
        - { section: Types of file, contents: files/types/*.ipynb }
        - { section: HDF5, contents: hdf5/*.ipynb }
        - { section: Conversion, contents: conversion/*.ipynb }
    - title: GPU
      contents:
        - { section: Kernels, contents: gpu/kernels/*.ipynb }
        - { section: Tensors and the device, contents: gpu/*.ipynb }
    - title: Tools
      contents: tools/*.ipynb
    - title: Benchmarks
      contents: benchmarks/*.ipynb
    - title: API
      contents: reference/*.md
