"""Paddle-Lite's OpenCL back end."""

from patcher.targets.opencl import Image, OpenCl, Shape, quarter


class PaddleLite(OpenCl):
    severity = "error"
    consequence = "Paddle-Lite stops with a fatal error"
    remedy = "move the operator to buffers with OPENCL_MEMORY_CONFIG_FILE at conversion"
    full_precision = "call set_opencl_precision(CL_PRECISION_FP32)"

    def tensor_image(self, shape: Shape) -> Image:
        if len(shape) > 4:  # its operator runs on the CPU
            return 0, 0
        n, c, h, w = (1, 1, 1, 1, *shape)[-4:]
        return (quarter(w), h) if len(shape) <= 2 else (w * quarter(c), n * h)

    def kernel_image(self, outputs: int, inputs: int, height: int, width: int) -> Image:
        return width * quarter(outputs), inputs * height
