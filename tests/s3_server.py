"""A real S3 server for `make s3-test`: SeaweedFS, which listens only on loopback."""

import json
import socket
import subprocess
from contextlib import ExitStack, suppress

import fsspec
import psutil

from tests.command import wait_until

BUCKET = "runs"
_KEY, _SECRET = "made-up-key", "made-up-secret"
_SERVICES = ("master", "volume", "filer", "s3")


class S3Server:
    def __init__(self, program, folder):
        with ExitStack() as stack:
            sockets = [
                stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)
            ]
            ports = [each.getsockname()[1] for each in sockets]
        flags = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
        options = dict(zip(flags, ports, strict=True))
        user = {"name": "test", "actions": ["Admin", "Read", "List", "Write"]}
        user["credentials"] = [{"accessKey": _KEY, "secretKey": _SECRET}]
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        options |= {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 100,
            "volume.preStopSeconds": 0,
            "filer.localSocket": folder / "filer.sock",
            "s3": "true",
            "s3.config": folder / "users.json",
            "s3.localSocket": folder / "s3.sock",
            "s3.port.iceberg": 0,
        }
        self._command = [program, "server", *(f"-{name}={x}" for name, x in options.items())]
        self._folder, self._process = folder, None
        #: With these, a client contacts nothing but this server.
        self.environment = {
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{options['s3.port']}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(folder / "no-config"),
            "AWS_SHARED_CREDENTIALS_FILE": str(folder / "no-credentials"),
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def start(self):
        """Start the server, and wait until it takes files. `environment` must be set by now."""
        if self._process:
            return
        with (self._folder / "server.log").open("ab") as log:
            self._process = subprocess.Popen(
                self._command, cwd=self._folder, stdout=log, stderr=log
            )
        wait_until(self._takes_files)
        listening = psutil.Process(self._process.pid).net_connections()
        assert {each.laddr.ip for each in listening} <= {"127.0.0.1", "::ffff:127.0.0.1"}

    def stop(self):
        """End the server at once, in the middle of whatever it does."""
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def _takes_files(self):
        assert self._process.poll() is None, (self._folder / "server.log").read_text()[-2000:]
        s3 = fsspec.filesystem("s3", use_listings_cache=False)
        with suppress(Exception):  # it refuses in many ways while it starts
            if not s3.exists(BUCKET):
                s3.mkdir(BUCKET)
            s3.pipe_file(f"{BUCKET}/ready", bytes(2**20))
            return True
        return False
