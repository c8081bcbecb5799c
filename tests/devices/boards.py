"""A real sshd on the loopback address, and an adb server that stands in for a phone."""

import getpass
import os
import shutil
import socket
import socketserver
import struct
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


class Board:
    """Each command that reaches it first reads `profile`, which a test may write."""

    def __init__(self, home):
        self.home, self.profile, self.temporary = home, home / "profile", home / "tmp $(x) 'y"
        for folder in self.temporary, home / "bin", home / "client":
            folder.mkdir()
        self.profile.write_text("")
        opening = f'TMPDIR=$(echo {home}/tmp*); export TMPDIR PATH={home}/bin:"$PATH"'
        self.shell = script(home / "shell", f'{opening}\n. {self.profile}\nexec sh -c "$1"')

    def launch_with(self, text):
        """The runner is "$@"."""
        launcher = script(self.home / "launcher", text)
        self.profile.write_text(f"export PNNX_PATCHER_LAUNCHER={launcher}\n")

    def is_clean(self):
        for _ in range(100):
            if not any(self.temporary.iterdir()):
                return True
            time.sleep(0.1)
        return False


@contextmanager
def over_ssh(board):
    """Its address. The `ssh` in the board's folder `client` knows its keys."""
    home = board.home
    for name in "host", "user":
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", home / name], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (home / "known").write_text(f"[127.0.0.1]:{port} {(home / 'host.pub').read_text()}")
    (home / "config").write_text(
        f"IdentityFile {home}/user\nUserKnownHostsFile {home}/known\nBatchMode yes\n"
    )
    script(home / "client" / "ssh", f'exec {shutil.which("ssh")} -F {home}/config "$@"')
    (home / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {home}/host\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {home}/user.pub\nPasswordAuthentication no\n"
        f'ForceCommand {board.shell} "$SSH_ORIGINAL_COMMAND"\n'
    )
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    with subprocess.Popen([SSHD, "-Def", home / "sshd_config"], stderr=subprocess.PIPE) as server:
        try:
            assert b"listening" in (line := server.stderr.readline()), line
            threading.Thread(target=server.stderr.read1, daemon=True).start()
            yield f"ssh://{getpass.getuser()}@127.0.0.1:{port}"
        finally:
            server.terminate()


class AdbRequest(socketserver.StreamRequestHandler):
    """It speaks adb's protocol between a client and its server."""

    def handle(self):
        while size := self.rfile.read(4):
            request = self.rfile.read(int(size, 16)).decode()
            self.wfile.write(b"OKAY")
            if request.startswith("shell"):
                return self.run(request.partition(":")[2])
            if request.startswith("host:tport"):
                self.wfile.write(bytes(8))
                continue
            listing = "".join(f"{name}\t{state}\n" for name, state in self.server.phones.items())
            answers = {"version": "0029", "devices": listing, "features": "shell_v2"}
            answer = answers[request.rpartition(":")[2]]
            return self.wfile.write(f"{len(answer):04x}{answer}".encode())

    def run(self, command):
        pipes, lock = (
            dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
            threading.Lock(),
        )

        def send(kind, data):
            with lock, suppress(OSError):
                self.wfile.write(struct.pack("<BI", kind, len(data)) + data)

        def forward(kind, stream):
            while data := stream.read1(4096):
                send(kind, data)

        def feed():
            with suppress(OSError, ValueError), shell.stdin:
                while (header := self.connection.recv(5, socket.MSG_WAITALL)) and header[0] != 4:
                    size = struct.unpack("<BI", header)[1]
                    shell.stdin.write(self.connection.recv(size, socket.MSG_WAITALL))

        with subprocess.Popen([self.server.board.shell, command], **pipes) as shell:
            threading.Thread(target=feed, daemon=True).start()
            (errors := threading.Thread(target=forward, args=(2, shell.stderr))).start()
            forward(1, shell.stdout)
            errors.join()
            send(3, bytes([shell.wait() % 256]))


@contextmanager
def over_adb(board):
    """The server, whose `phones` are the states by serial."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), AdbRequest) as server:
        server.board, server.phones, server.daemon_threads = board, {}, True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
