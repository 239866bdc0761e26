site_name: torchspecs
strict: true
theme:
  name: readthedocs
  highlightjs: false # It would be loaded from a CDN.
markdown_extensions: [tables, fenced_code]
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            merge_init_into_class: true
            filters: ["!^_"]
nav:
  - Quick start: index.md
  - Conventions: conventions.md
  - Guides:
      - Finding an env's mask: finding-masks.md
      - Policies and hooks: policies.md
      - Training: training.md
      - Networks: networks.md
      - Using a trained policy: acting.md
      - Run folders: runs.md
      - Experiments: experiments.md
      - Evaluation: evaluation.md
      - Board and card games: games.md
      - Algorithms: algorithms.md
      - Action spaces: action-spaces.md
      - Distributions: distributions.md
      - Observations: observations.md
      - Missions: missions.md
      - Debugging masks: check.md
      - ONNX export: export.md
      - Devices and workers: scale.md
  - Simulators and integrations:
      - Gymnasium and TorchRL: gymnasium.md
      - VMAS: vmas.md
      - SMAX: smax.md
      - SMAC-style envs: smac.md
      - rl4co: rl4co.md
      - EnvPool: envpool.md
      - PettingZoo: pettingzoo.md
      - OpenSpiel: openspiel.md
      - Unity: unity.md
      - Godot: godot.md
      - SMARTS: smarts.md
      - BenchMARL: benchmarl.md
  - Migrating: migrating.md
  - Errors and limits: errors.md
  - Learning results: results.md
  - Performance: performance.md
  - API reference: api.md
  - Architecture: architecture.md
