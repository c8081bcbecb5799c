"""The ways to a device's shell. Each is a command that runs one script there."""

import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from patcher.errors import UsageError

_NAME = re.compile(r"\w[\w.:%@-]*")  # of a host, a user or a serial, which no option begins like
_SECONDS_TO_CONNECT = 20
_ADB_STATES = {
    "unauthorized": "has not authorised this computer: unlock it, and allow USB debugging",
    "offline": "is offline: plug it in again, or run `adb reconnect`",
    "no": "may not be used by this user: add its udev rule",
}


@dataclass(frozen=True)
class Link:
    name: str  # for messages
    prefix: tuple[str, ...] = ()  # with none, the device is this machine
    launcher: tuple[str, ...] = ()  # the command that the runner is given to

    def command(self, script: str) -> list[str]:
        """The user's login shell may be any."""
        return (
            [*self.prefix, f"sh -c {shlex.quote(script)}"] if self.prefix else ["sh", "-c", script]
        )


def link_to(address: str, scratch: Path) -> Link:
    return _by_ssh(address, scratch) if address.startswith("ssh:") else _by_adb(address)


def _ssh_place(address: str) -> list[str]:
    problem = UsageError(f"{address!r} is not of the form ssh://user@host:port")
    try:
        parts = urlsplit(address)
        port = parts.port
    except ValueError as error:
        raise problem from error
    host = re.sub(r"^\[|\]$", "", re.sub(r":\d+$", "", parts.netloc.rpartition("@")[2]))
    user = ["-l", parts.username] if parts.username is not None else []
    is_plain = parts.path in ("", "/") and not (parts.query or parts.fragment or parts.password)
    if not (is_plain and all(map(_NAME.fullmatch, [host.lstrip(":"), *user[1:]]))):
        raise problem
    return [*user, *(["-p", str(port)] if port else []), "--", host]


def _by_ssh(address: str, scratch: Path) -> Link:
    """The user's own configuration, keys and host checking apply."""
    options = [f"ConnectTimeout={_SECONDS_TO_CONNECT}", "ServerAliveInterval=10"]
    if sys.platform != "win32" and re.fullmatch(r"[\w/.-]{1,70}", str(scratch)):
        options += ["ControlMaster=auto", f"ControlPath={scratch}/ssh"]  # so it logs in once
    words = (word for option in options for word in ("-o", option))
    return Link(address, (_program("ssh", "OpenSSH's client"), "-T", *words, *_ssh_place(address)))


def _by_adb(address: str) -> Link:
    if not re.fullmatch(rf"adb(://{_NAME.pattern})?", address):
        raise UsageError(f"{address!r} is not of the form adb://SERIAL")
    adb, serial = _program("adb", "Android's platform tools"), address[len("adb://") :]
    try:
        listing = subprocess.run(
            [adb, "devices"],
            capture_output=True,
            text=True,
            timeout=_SECONDS_TO_CONNECT,
            check=True,
        )
    except subprocess.SubprocessError as error:
        raise UsageError(f"`adb devices` failed: {error}") from error
    states = dict(re.findall(r"(?m)^(\S+)\t(\w+)", listing.stdout))
    known = f"adb sees {', '.join(states)}" if states else "connect one, and turn USB debugging on"
    if not serial and len(states) > 1:
        raise UsageError(f"there are several devices: {known}. Name one, as in adb://{min(states)}")
    if (serial := serial or next(iter(states), "")) not in states:
        raise UsageError(f"there is no Android device{f' {serial}' * bool(serial)}: {known}")
    if (state := states[serial]) != "device":
        raise UsageError(f"{serial} {_ADB_STATES.get(state, f'is in the state {state}')}")
    return Link(f"adb://{serial}", (adb, "-s", serial, "shell", "-T"))


def _program(name: str, package: str) -> str:
    if not (path := shutil.which(name)):
        raise UsageError(f"there is no `{name}` on the PATH; install {package}")
    return path
