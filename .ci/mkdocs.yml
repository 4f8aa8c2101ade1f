site_name: jaxopt_bp
docs_dir: ../docs
site_dir: ../site
use_directory_urls: false
theme:
  name: readthedocs
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - methods.md
  - objectives.md
  - likelihoods.md
  - inputs.md
  - fit.md
  - curves.md
  - equations.md
  - optax.md
  - hardware.md
  - checkpoints.md
  - plots.md
  - models.md
  - migrating.md
  - benchmarks.md
  - architecture.md
  - api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            docstring_section_style: list
            filters: ["!^_[^_]", "!^user_functions$"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
