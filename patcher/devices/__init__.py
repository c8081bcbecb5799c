"""The ways to run written files: on this CPU, on emulated ARM, on Vulkan and in MNN."""
