"""One model, with all that the user said about it, on the command line or in pyproject.toml."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from patcher.cli.configuration import find_models, split_table
from patcher.cli.settings import KEYS, Settings, parse_settings
from patcher.errors import UsageError
from patcher.sources.inputshape import SizeLimits
from patcher.sources.options import Options
from patcher.targets.profiles import find_targets


@dataclass(frozen=True)
class Job:
    model: str
    settings: Settings
    options: Options
    name: str = ""  # of its table in pyproject.toml
    root: Path | None = None  # where its relative paths start, if not here


def make_job(
    model: str,
    words: Sequence[str],
    given: Mapping[str, Any],
    name: str = "",
    root: Path | None = None,
) -> Job:
    """`words` are pnnx's arguments, and `given` has the options that were set."""
    settings = parse_settings(words)
    options = Options.of(fp16=settings.fp16, has_own_paths=settings.paths, **given)
    for shape in (*(settings.inputshape or ()), *(settings.inputshape2 or ())):
        SizeLimits(options.max_elements, options.max_rank).check(shape)
    find_targets(options.target, options.limit)  # so that a wrong name fails before torch loads
    return Job(model, settings, options, name, root)


def configured_jobs(given: Mapping[str, Any]) -> dict[str, Callable[[], Job]]:
    """By name. Each is made when it is due, so that one bad table does not stop the others."""
    root, tables = find_models(Path.cwd())
    here = {key: x.absolute() if isinstance(x, Path) else x for key, x in given.items()}
    if "report" in here and len(tables) > 1:
        raise UsageError("--report is for one model; give each its own `report` in pyproject.toml")

    def maker(name: str) -> Callable[[], Job]:
        def make() -> Job:
            options, words = split_table(tables[name], KEYS)
            return make_job(options.pop("model"), words, options | here, name, root)

        return make

    return {name: maker(name) for name in tables}
