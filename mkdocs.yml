site_name: probekit
site_description: Do an agent's hidden states show what it will do before its words do?
strict: true
# Pages are plain files, so the site can be read from the disk with no server.
use_directory_urls: false
hooks:
  - docs/_hooks/reference.py
  - docs/_hooks/notebook.py
  - docs/_hooks/figures.py
  - docs/_hooks/offline.py
  - docs/_hooks/search.py
  - docs/_hooks/tables.py
exclude_docs: _hooks/

theme:
  name: material
  # The theme would otherwise load its fonts from another host.
  font: false
  palette:
    primary: blue grey
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search:
      # A single dash joins, so that max-states is one word.
      separator: '(?:[\s,;:!?=()\[\]{}"`/|]|--|\.(?!\d)|&[lg]t;)+'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            allow_inspection: false
            show_root_heading: true
            show_source: false
            show_bases: false
            show_attribute_values: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            inherited_members: true
            filters: ["!^_", "!^(check_model|follow_tokens)$"]

nav:
  - Home: index.md
  - Getting started: getting-started.md
  - Guides:
      - Study your own model: guides/researcher.md
      - Probe for wrong answers: notebooks/wrong-answers.md
      - Read what a probe has found: notebooks/read-a-probe.md
      - Test a tool layout: guides/layouts.md
      - Pilot, size and grow: notebooks/grow-a-study.md
      - Reproduce the result: guides/student.md
      - Train a truth probe: notebooks/truth-probe.md
  - Method and result:
      - The method: method.md
      - Measures and related work: measures.md
      - Calibration: calibration.md
      - Controls on a real model: controls.md
      - The reference study: no-window.md
      - The knee study: knee.md
      - The thinking study: thinking.md
      - Tutorial notebook: tutorial.md
  - Running a study:
      - Models and chat templates: study/models.md
      - States and importing: study/states.md
      - Layouts: study/layouts.md
      - Outcomes: study/outcomes.md
      - Growing, merging and replaying: study/growing.md
      - Episodes and screening: study/episodes.md
      - Probes and monitors: study/probes.md
      - Plain probing: study/texts.md
      - Activations and results in Python: study/activations.md
      - The report: study/report.md
      - Speed: study/speed.md
  - Defending an agent:
      - Comparing defenses: defend/comparing.md
      - Detectors: defend/detectors.md
      - Detectors on real logs: defend/real-logs.md
      - Defenses: defend/defenses.md
      - Defenses on SmolLM3-3B: defend/measured.md
  - Stress testing:
      - Stress tests: stress/stress-tests.md
      - Scoring and audit: stress/scoring.md
      - A stress test of SmolLM3-3B: stress/measured.md
  - Reference:
      - Commands: reference/commands.md
      - Settings: reference/settings.md
      - Python API: reference/api.md
      - Run folders and result files: reference/run-folders.md
  - Other probing libraries: other-libraries.md
  - Architecture: architecture.md
