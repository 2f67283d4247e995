site_name: dermadapt
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: {show_root_heading: true, show_root_full_path: false, show_source: false, merge_init_into_class: true, heading_level: 3}
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences]
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - Walk-throughs: [adapt.md, benchmark.md, strategy.md]
  - Topics: [data.md, images.md, methods.md, training.md, configuration.md, reference.md]
  - Measurements: [results.md, study.md, speed.md]
  - contributing.md
