"""Where this package keeps files of its own between runs."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    return Path(os.getenv("PNNX_PATCHER_CACHE") or user_cache_path("pnnx-patcher")).absolute()
