"""All of ONNX: reading a file, rewriting one, and writing a model as one."""
