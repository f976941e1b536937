site_name: hk_ode
site_description: Neural ODEs, continuous normalizing flows and PointFlow for Haiku
strict: true
use_directory_urls: false # This lets site/index.html work without a server.
docs_dir: build/docs # docs/tools/build.py copies the pages here, and then runs Zensical.
extra_css: [style.css]

theme:
  variant: classic
  font: false
  palette: { primary: teal }
  features: [navigation.sections, navigation.footer, toc.integrate, content.code.copy]

markdown_extensions:
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - offline
  - mkdocstrings:
      handlers:
        python:
          paths: [., examples/pointflow]
          options:
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false
            docstring_section_style: list
            extensions: [docs/tools/doctests.py]
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start: index.md
  - Tutorials:
      - tutorials/first-ode.md
      - tutorials/density.md
      - tutorials/posterior.md
      - tutorials/events.md
      - tutorials/minimal-pointflow.md
      - tutorials/scans.md
      - examples.md
  - How to:
      - how-to/tolerance.md
      - how-to/batches.md
      - how-to/failures.md
      - how-to/stiff.md
      - how-to/inputs.md
      - how-to/devices.md
      - how-to/guidance.md
      - how-to/numpyro.md
      - how-to/flax-equinox.md
      - lift.md
      - migrating.md
      - troubleshooting.md
  - The library:
      - odeint.md
      - solvers.md
      - switches.md
      - events.md
      - density.md
      - flows.md
  - PointFlow:
      - pointflow.md
      - training.md
      - data.md
      - metrics.md
  - Measurements:
      - accuracy.md
      - performance.md
      - quality.md
  - Reference:
      - api.md
      - glossary.md
      - changelog.md
      - contributing.md
