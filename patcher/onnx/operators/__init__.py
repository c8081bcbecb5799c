"""ONNX's operators in PyTorch, with a file for each family."""

import pkgutil
from importlib import import_module


def load_readers() -> None:
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
