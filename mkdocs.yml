site_name: pnnx-patcher
site_dir: build/site
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences]
nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Guides:
      - A classifier: classifiers.md
      - A detector: detection.md
      - An assistant: generation.md
      - A pipeline: pipelines.md
      - An ONNX file: onnx.md
      - A state-space model: scans.md
      - int8 and int4: quantization.md
      - A device: targets.md
      - A pre-commit check: pre-commit.md
      - A failed export: failures.md
      - Writing a patch: patches.md
  - Reference:
      - Commands and options: reference/commands.md
      - Models and inputs: inputs.md
      - Exporting from Python: python.md
      - Python functions: reference/api.md
      - The files and the Python runtime: files.md
      - The C++ runtime: cpp.md
      - Findings: findings.md
      - Operators: reference/operators.md
      - Results by model: reference/models.md
      - Figures: figures.md
  - Reasons:
      - Verification: verification.md
      - Architecture: architecture.md
      - Faults in ncnn: ncnn-faults.md
