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
  - ops.md
  - optimizers.md
  - lookahead.md
  - layers.md
  - low-precision.md
  - extending.md
  - translating.md
  - porting.md
  - checking.md
  - verdicts.md
  - limits.md
  - performance.md
  - formats.md
  - API reference:
      - api/ops.md
      - api/optim.md
      - api/nn.md
      - api/port.md
      - api/torch_ref.md
