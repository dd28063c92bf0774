site_name: ampkit
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            docstring_options: {warn_missing_types: false, warn_unknown_params: false, warnings: false}
nav:
  - Tutorial: index.md
  - How to:
      - Choose and train a prior: priors.md
      - Describe your sensor: sensors.md
      - MRI: mri.md
      - CT: ct.md
      - Cameras: cameras.md
      - Fluorescence microscopy: microscopy.md
      - Recordings and NMR: recordings.md
      - Regression: regression.md
      - Read a result: results.md
      - Use the command line: command-line.md
      - Run large jobs: large-jobs.md
      - Use PyTorch, CuPy and GPUs: devices.md
      - Predict the error: theory.md
  - Reference:
      - API: api.md
      - File formats: formats.md
      - Limits: limits.md
      - Benchmarks: benchmarks.md
  - Background:
      - Method: method.md
      - Sources: sources.md
      - Architecture: architecture.md
