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
  - Tutorials:
      - tutorials/all-of-jaxgrad.md
      - tutorials/gradient-tricks.md
      - tutorials/port-a-model.md
      - tutorials/continue-a-run.md
  - Guides:
      - ops.md
      - layers.md
      - optimizers.md
      - low-precision.md
      - lookahead.md
      - translating.md
      - matching.md
      - porting.md
      - checkpoints.md
      - checking.md
      - extending.md
  - Explanations:
      - verdicts.md
      - limits.md
      - performance.md
  - Reference:
      - api/ops.md
      - api/optim.md
      - api/nn.md
      - api/port.md
      - api/torch_ref.md
      - formats.md
