site_name: mgjax
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - tutorial.md
  - recipes.md
  - glossary.md
  - Planning: [models.md, functions.md, evaluation.md, control.md, criteria.md]
  - Learning: [learning.md, actions.md]
  - Results: [performance.md, papers.md, papers-learning.md]
  - Running and changing it: [devices.md, architecture.md]
  - Reference: [reference/mgjax.md, reference/td.md, reference/extras.md]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_source: false
            docstring_options:
              # One line may describe several arguments, and a class describes those of its constructor.
              warnings: false
