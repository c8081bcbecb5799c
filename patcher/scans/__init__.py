"""Linear recurrences as short graphs, in plain PyTorch, for the ncnn and the ONNX route alike."""
