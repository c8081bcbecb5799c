"""Times files in the C++ runtime, on one thread. The first call builds ncnn for this machine."""

import platform
import tempfile
from contextlib import closing
from pathlib import Path

from patcher.bundle.files import Files, relocated
from patcher.devices.arrays import write_arrays
from patcher.devices.building import System
from patcher.devices.device import Timing
from patcher.devices.links import Link
from patcher.devices.made_up import made_up_case
from patcher.devices.runner import RunnerDevice
from patcher.devices.session import Session
from patcher.runtime.manifest import Manifest

HERE = System(platform.machine())


def timed_in_cpp(stem: Path, runs: int, by_layer: bool = False) -> Timing:
    manifest = Manifest.read(Path(f"{stem}.patcher.json"))
    places = {name: str(stem.absolute().with_name(name)) for name in manifest.files}
    with tempfile.TemporaryDirectory() as scratch, closing(Session(Link("here"))) as session:
        files = Files.of(relocated(manifest, places), Path(scratch))
        case = write_arrays(Path(scratch, "case"), made_up_case(manifest)[0])
        device = RunnerDevice(600, "", 1, None, session=session, system=HERE)
        return device.timing(files, [case] * runs, by_layer)
