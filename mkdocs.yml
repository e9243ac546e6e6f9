site_name: jaxnn
strict: true
nav:
  - index.md
  - Guides: [tutorial.md, images.md, sequences.md, pieces.md, layers.md, architectures.md, parts.md, hub.md, post_training.md, training.md, long_runs.md, sweeps.md, tables.md, migrating.md]
  - api.md
  - Details: [numerics.md, files.md, devices.md, performance.md, experiments.md, contributing.md]
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [.ci/reference.py]
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
