"""The only code that orders stages: convert, check, verify, and the rewriting of an ONNX file."""
