site_name: robustlr
site_description: Small, robust and private models in JAX
use_directory_urls: false  # So that site/index.html opens with no server.

theme:
  name: readthedocs
  navigation_depth: 3
extra_css: [style.css]

nav:
  - index.md
  - compress.md
  - Train:
      - train.md
      - data.md
      - pretrained.md
      - adopting.md
      - sharding.md
  - Small, robust, private:
      - small.md
      - adversarial.md
      - robustness.md
      - privacy.md
      - federated.md
      - sites.md
  - Ship:
      - deploy.md
  - Other models:
      - odes.md
      - multiindex.md
  - Reference:
      - flags.md  # Made by the hook.
      - api.md
      - files.md
      - development.md

hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            group_by_category: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
