# `make docs` copies the pages, and the files that they link to, into build/manual.
site_name: equifuse
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
theme:
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warnings: false}
            extensions: [docs/contributing/plain_roles.py]
            filters: ["!^_", "!^(forward|equation|extra_repr|reset_parameters|[gs]et_extra_state)$"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_signature_annotations: true
            show_source: false
nav:
  - Home: README.md
  - Getting started: docs/getting-started.md
  - Force fields:
      - docs/dynamics.md
      - docs/potentials.md
      - docs/models.md
      - docs/lammps.md
  - Hamiltonians:
      - docs/hamiltonians.md
      - docs/hamiltonian-layers.md
  - Collider physics:
      - docs/jets.md
      - docs/from-lgatr.md
      - docs/transformers.md
  - Layers:
      - docs/o3.md
      - docs/graphs.md
      - docs/lorentz.md
      - docs/blocks.md
      - docs/recipes.md
  - In practice:
      - docs/accelerate.md
      - docs/pytorch.md
      - docs/deployment.md
      - docs/gpu.md
      - docs/examples.md
      - docs/pitfalls.md
  - Speed:
      - docs/speed.md
      - docs/results/force-fields.md
      - docs/results/hamiltonians.md
      - docs/results/jets.md
      - docs/results/layers.md
      - docs/results/devices.md
  - Reference:
      - docs/api.md
      - CHANGELOG.md
  - Contributing:
      - docs/contributing/architecture.md
      - docs/contributing/gpu-internals.md
