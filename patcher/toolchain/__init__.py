"""The stock tools: the trace that pnnx reads, pnnx itself, and ncnn."""
