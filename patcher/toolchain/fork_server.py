"""A process that has imported numpy and ncnn, and forks for each run of a module that needs them.

It reads a request from each line, and answers with the run's exit status.
"""

import json
import os
import runpy
import sys
import traceback
import zipfile  # noqa: F401  # which numpy imports for each .npz

import patcher.net.survey
import patcher.runtime.loader  # noqa: F401
from patcher.toolchain.systems import child_limits


def _run(module: str, arguments: list[str], log: str, environment: dict[str, str]) -> int:
    if limit := child_limits():
        limit()
    os.chdir(os.path.dirname(log))  # noqa: PTH120
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = arguments
    try:
        runpy.run_module(module, run_name="__main__")
    except SystemExit as ending:
        print(ending, file=sys.stderr)
    except Exception:
        traceback.print_exc()
    else:
        return 0
    return 1


if __name__ == "__main__":
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            status = 1
            try:
                status = _run(*json.loads(line))
                sys.stderr.flush()
            finally:
                os._exit(status)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
