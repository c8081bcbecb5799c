- id: pnnx-patcher-check
  name: pnnx-patcher check
  description: Checks that the models in [tool.pnnx-patcher] still convert to ncnn.
  entry: pnnx-patcher check
  # The models import the project's own packages, so the hook runs in its environment.
  language: system
  pass_filenames: false
  # Any file can be one that a model reads. A run with nothing changed is answered from the cache.
  always_run: true
