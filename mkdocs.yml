site_name: pyzsl
site_description: Zero-shot recognition through fused counterfactual kernels
# The site is read from the disk, and loads no font from the network.
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # The source is read and not imported, so the kernels need not be built.
            allow_inspection: false
            docstring_options:
              warn_missing_types: false
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            # A member without a docstring is plumbing, and is left out.
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Models:
      - Your own data: own-data.md
      - Zero-shot models: models.md
      - A catalogue in service: catalogue.md
      - From photos to a service: service.md
      - Images and parts: images.md
      - scikit-learn: scikit-learn.md
      - Open-set recognition: open-set.md
      - Explanations: explanations.md
      - Methods: methods.md
      - Comparing methods: comparing.md
  - The gate:
      - Your own generator: own-generator.md
      - The gate module: gate.md
      - How the search works: search.md
      - The kernels: kernels.md
      - GPUs: gpu.md
  - Reference:
      - API: api.md
      - Formulas: formulas.md
      - Settings: settings.md
      - File formats: formats.md
      - Backbones and text models: backbones.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
      - Changelog: CHANGELOG.md
