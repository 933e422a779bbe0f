# `make docs` copies this file and the prepared notebooks to _proc/, so paths are relative to nbs/.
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
      - { text: Tutorial, href: guides/00_tutorial.ipynb }
      - { text: Formats, href: formats/00_ieee.ipynb }
      - { text: API, href: reference/float_lab.md }
      - { text: Benchmarks, href: guides/08_benchmarks.ipynb }
  sidebar:
    style: docked
    collapse-level: 1
    contents:
      - { text: Home, href: index.ipynb }
      - { section: Guides, contents: guides/*.ipynb }
      - { section: Formats, contents: formats/*.ipynb }
      - { section: Schemes and quantising, contents: quant/*.ipynb }
      - { section: HDF5, contents: hdf5/*.ipynb }
      - { section: Files, contents: files/*.ipynb }
      - { section: GPU, contents: gpu/*.ipynb }
      - { section: GPU kernels, contents: gpu/kernels/*.ipynb }
      - { section: Plots and tools, contents: tools/*.ipynb }
      - { section: Core, contents: core/*.ipynb }
      - { section: API reference, contents: reference/*.md }
