"""The ways to run written files: on this CPU or its GPU, in an emulator, or on a device."""
