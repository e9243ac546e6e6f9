site_name: jaxnn
strict: true
theme:
  name: material
  font: false  # The default fonts would be fetched from Google.
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.tabs, search.highlight]
nav:
  - Getting started: [index.md, install.md, tutorial.md, concepts.md, mnist.md, migrating.md]
  - Guides:
      - Training: [training.md, optax_losses.md, long_runs.md, sweeps.md, files.md, devices.md]
      - Kinds of data: [images.md, sequences.md, pieces.md, tables.md]
      - Building models: [layers.md, architectures.md, parts.md]
      - Pretrained models: [hub.md, post_training.md]
  - Recipes: [recipes/flow_matching.md, recipes/contrastive.md, recipes/segmentation.md, recipes/annealing.md]
  - Reference:
      - reference/index.md
      - reference/activations.md
      - reference/layers.md
      - reference/convolution.md
      - reference/normalization.md
      - reference/sequences.md
      - reference/containers.md
      - reference/custom_layers.md
      - reference/losses.md
      - reference/metrics.md
      - reference/training.md
      - reference/evaluation.md
      - reference/generation.md
      - reference/data.md
      - reference/files.md
      - reference/parts.md
      - reference/hub.md
      - reference/tables.md
      - reference/tools.md
  - Details: [numerics.md, performance.md, experiments.md, internals.md, contributing.md]
validation:
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [.ci/reference.py]
            filters: ["!^_"]
            docstring_section_style: list
            heading_level: 2
            merge_init_into_class: true
            separate_signature: true
            show_overloads: false
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
