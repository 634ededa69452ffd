"""A real S3 server, SeaweedFS, which checks credentials and reaches out to nothing."""

import json
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

from pyarrow import fs

from tests.support.command import wait_until
from tests.support.free_ports import free_port
from tests.support.programs import need

KEY, SECRET = "test-key", "a-secret-that-must-not-be-stored"
_PORTS = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


class ObjectStore:
    """`environment` is what a command needs to use it. `client` is the test's own way in."""

    def __init__(self, host="127.0.0.1"):
        self._program, self._host = need("weed", "SeaweedFS, as an S3 server"), host
        self._scratch = Path(tempfile.mkdtemp(dir="/tmp"))
        self._ports = {name: free_port(host) for name in _PORTS}
        user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (self._scratch / "users.json").write_text(json.dumps({"identities": [user]}))
        self.endpoint = f"http://{host}:{self._ports['-s3.port']}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.client = fs.S3FileSystem(
            access_key=KEY,
            secret_key=SECRET,
            endpoint_override=self.endpoint,
            region="us-east-1",
            allow_bucket_creation=True,
            request_timeout=60,
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
        )
        self.start()

    def start(self):
        options = {
            "-dir": self._scratch,
            "-ip": self._host,
            "-master.telemetry": "false",
            "-master.peers": "none",  # or it waits for an election
            "-master.volumeSizeLimitMB": 64,
            "-volume.max": 100,
            "-volume.minFreeSpace": 0,
            "-filer.localSocket": self._scratch / "filer.sock",
            "-s3.localSocket": self._scratch / "s3.sock",
            "-s3.config": self._scratch / "users.json",
            "-s3.port.iceberg": 0,
        }
        arguments = [f"{name}={value}" for name, value in (options | self._ports).items()]
        with (self._scratch / "server.log").open("a") as log:
            self._process = subprocess.Popen(
                [self._program, "server", "-s3", *arguments], cwd=self._scratch, stdout=log, stderr=log
            )
        wait_until(self._takes_a_file)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def close(self):
        self.stop()
        shutil.rmtree(self._scratch)

    def new_prefix(self):
        return f"s3://bucket/{uuid.uuid4().hex}"

    def files(self, uri):
        """The contents of every object under a URI, by its name below it."""
        root = uri.removeprefix("s3://")
        found = self.client.get_file_info(fs.FileSelector(root, allow_not_found=True, recursive=True))
        return {one.path.removeprefix(f"{root}/"): self.read(one.path) for one in found if one.is_file}

    def read(self, uri):
        with self.client.open_input_file(uri.removeprefix("s3://")) as file:
            return file.read()

    def write(self, uri, data):
        with self.client.open_output_stream(uri.removeprefix("s3://"), compression=None) as file:
            file.write(data)

    def upload(self, folder, uri):
        for file in filter(Path.is_file, Path(folder).rglob("*")):
            self.write(f"{uri}/{file.relative_to(folder)}", file.read_bytes())
        return uri

    def download(self, uri, folder):
        for name, data in self.files(uri).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return folder

    def _takes_a_file(self):
        assert self._process.poll() is None, (self._scratch / "server.log").read_text()
        try:
            self.client.create_dir("bucket")
            for name in "ab":  # after a first write, a new server holds the next until it has made its volumes
                self.write(f"bucket/ready/{name}", bytes(300_000))
        except OSError:
            return False
        return True
