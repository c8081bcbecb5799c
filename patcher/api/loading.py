"""A name or a path to a model, in whichever format it is."""

from pathlib import Path

from patcher.sources.model_files import is_onnx_file, load_torch_file
from patcher.sources.model_names import load_named
from patcher.sources.source import Source


def load_source(name: str, trust_remote_code: bool = False, as_pipeline: bool = False) -> Source:
    return load_named(name, trust_remote_code, as_pipeline) or load_model_file(Path(name))


def load_model_file(path: Path) -> Source:
    if not is_onnx_file(path):
        return load_torch_file(path)
    from patcher.onnx.inputs import load_onnx_file  # which is slow to import

    return load_onnx_file(path)
