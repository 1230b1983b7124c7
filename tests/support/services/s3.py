"""SeaweedFS, as a real server that speaks S3."""

import contextlib
import json
import os
import uuid
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from tests.support.processes import Daemon, free_port
from tests.support.services.downloads import conda_program

_ACCESS_KEY = "test-access-key"
_SECRET_KEY = "test-secret-key"
_REGION = "us-east-1"
_BUCKET = "fleetmeter"


@dataclass(frozen=True)
class S3Server:
    endpoint: str

    @property
    def environment(self):
        """What an S3 client needs in its environment to use this server and ask no other."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ALLOW_HTTP": "true",
            "AWS_ACCESS_KEY_ID": _ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET_KEY,
            "AWS_REGION": _REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def new_url(self):
        """An empty place in a bucket that exists."""
        return f"s3://{_BUCKET}/{uuid.uuid4().hex[:12]}"


@contextlib.contextmanager
def seaweedfs(folder):
    identities = Path(folder) / "identities.json"
    credentials = [{"accessKey": _ACCESS_KEY, "secretKey": _SECRET_KEY}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    identities.write_text(json.dumps({"identities": [identity]}))
    port = free_port()
    other_ports = ("master.port", "volume.port", "filer.port")
    grpc_ports = (f"{name}.grpc" for name in (*other_ports, "s3.port"))
    options = {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3.ip.bind": "127.0.0.1",
        "s3.config": identities,
        "s3.port": port,
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 32,
        **{name: free_port() for name in (*other_ports, *grpc_ports)},
    }
    flags = (f"-{name}={value}" for name, value in options.items())
    with Daemon(conda_program("seaweedfs", "weed"), "server", "-s3", *flags, cwd=folder) as daemon:
        daemon.wait_for_port(port)
        server = S3Server(f"http://127.0.0.1:{port}")
        _create_bucket(server)
        yield server


def _create_bucket(server):
    # Arrow's S3 client would otherwise ask the cloud's metadata address about itself.
    with mock.patch.dict(os.environ, server.environment):
        from pyarrow.fs import S3FileSystem

        keys = {"access_key": _ACCESS_KEY, "secret_key": _SECRET_KEY, "region": _REGION}
        files = S3FileSystem(endpoint_override=server.endpoint, allow_bucket_creation=True, **keys)
        files.create_dir(_BUCKET)
        # The first write waits for the server to set up its volumes.
        with files.open_output_stream(f"{_BUCKET}/ready") as file:
            file.write(b"ready")
