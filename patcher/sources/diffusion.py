"""Published diffusers pipelines, as a function from their usual arguments to their result."""

import inspect
from pathlib import Path
from typing import Any

from patcher.errors import needs_extra
from patcher.sources.source import Source

_INDEX = "model_index.json"
_TEXTS = {
    "prompt": ("a photograph of a lighthouse at dusk", "two cats, asleep"),
    "negative_prompt": ("", "blurry"),
}
_STEPS, _GUIDANCE = "num_inference_steps", "guidance_scale"


def is_diffusers(name: str, revision: str | None) -> bool:
    if Path(name).is_dir():
        return Path(name, _INDEX).is_file()
    with needs_extra("diffusers"):
        from huggingface_hub import errors, hf_hub_download
    try:
        return bool(hf_hub_download(name, _INDEX, revision=revision))
    except (errors.EntryNotFoundError, errors.HfHubHTTPError):
        return False


def from_diffusers(name: str, revision: str | None, stem: str, is_trusted: bool) -> Source:
    """The count of steps is the pipeline's own, unless `choices` has others."""
    with needs_extra("diffusers"):
        from diffusers import DiffusionPipeline
    pipe = DiffusionPipeline.from_pretrained(name, revision=revision, trust_remote_code=is_trusted)
    pipe.set_progress_bar_config(disable=True)
    own = inspect.signature(pipe.__call__).parameters
    fixed = {"output_type": "pt"} if "output_type" in own else {}

    def run(*args: Any, **kwargs: Any) -> Any:
        return pipe(**signature.bind(*args, **kwargs).arguments, **fixed)

    taken = [own[key] for key in (*_TEXTS, _STEPS, _GUIDANCE) if key in own]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    taken = [x.replace(kind=kind, default="" if x.name in _TEXTS else x.default) for x in taken]
    vars(run)["__signature__"] = signature = inspect.Signature(taken)
    examples: list[dict[str, Any]] = [{x: _TEXTS[x][n] for x in _TEXTS if x in own} for n in (0, 1)]
    if _GUIDANCE in own and isinstance(usual := own[_GUIDANCE].default, int | float):
        examples[0][_GUIDANCE], examples[1][_GUIDANCE] = float(usual), usual + 1.5
    return Source(run, stem, None, examples[0], examples[1] or None)
