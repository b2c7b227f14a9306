site_name: jaxgrad
theme:
  name: material
  font: false
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            separate_signature: true
nav:
  - index.md
  - walkthrough.md
  - ops.md
  - gallery.md
  - from-torch.md
  - optimizers.md
  - low-precision.md
  - lookahead.md
  - layers.md
  - functional.md
  - traps.md
  - extending.md
  - porting.md
  - parity.md
  - judge.md
  - accuracy.md
  - performance.md
  - devices.md
  - alternatives.md
  - limits.md
  - formats.md
  - architecture.md
  - credits.md
  - API reference:
      - api/ops.md
      - api/optim.md
      - api/nn.md
      - api/port.md
      - api/torch_ref.md
