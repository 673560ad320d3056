"""Servers on loopback that the tests start: a hub, and SeaweedFS for S3."""

import contextlib
import hashlib
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import botocore.session
import pytest
from botocore.config import Config

from helpers import ROOT

KEYS = {"AWS_ACCESS_KEY_ID": "dummy-key", "AWS_SECRET_ACCESS_KEY": "dummy-secret"}


class Quiet(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def answer(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.send_header("Content-Length", str(len(body) if length is None else length))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@contextlib.contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def hub_of(revisions, cache):
    """Serves the model a/b. Yields an environment, and the names of the files that are fetched."""
    commits = {name: hashlib.sha1(name.encode()).hexdigest() for name in revisions}
    commits |= {commit: commit for commit in commits.values()}
    files_of = {commits[name]: files for name, files in revisions.items()}
    fetched = set()

    class Hub(Quiet):
        def do_GET(self):
            words = unquote(urlparse(self.path).path).removeprefix("/api/models").split("/", 5)
            _, _, _, action, revision, name = [*words, "", "", ""][:6]
            if (commit := commits.get(revision or "main")) is None:
                return self.answer(404, X_Error_Code="RevisionNotFound")
            files = files_of[commit]
            if action == "resolve":
                body = files[name]
                fetched.add(name)
            elif action == "tree":
                body = [
                    {"type": "file", "path": k, "size": len(v), "oid": str(i)}
                    for i, (k, v) in enumerate(files.items())
                ]
            else:
                body = {"id": "a/b", "sha": commit, "siblings": [{"rfilename": k} for k in files]}
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            tag = hashlib.sha1(name.encode() + body).hexdigest()
            return self.answer(200, body, X_Repo_Commit=commit, ETag=f'"{tag}"')

        do_HEAD = do_GET

    with serving(Hub) as url:
        own = {"HF_ENDPOINT": url, "HF_HOME": str(cache), "HF_HUB_DISABLE_TELEMETRY": "1"}
        yield {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | own, fetched


def use_s3(monkeypatch, endpoint):
    """With dummy keys, and nothing of this machine's."""
    for name in os.environ.copy():
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    settings = KEYS | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_MAX_ATTEMPTS": "3",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


class SeaweedFS:
    """With the bucket "bucket". Its data outlives a kill."""

    def __init__(self, folder):
        self._program = shutil.which(
            "weed", path=f"{ROOT}/.venv/seaweedfs/bin:{os.environ['PATH']}"
        )
        if self._program is None:
            pytest.skip("SeaweedFS is not installed; `make test-long-checkpoints` installs it")
        self._folder = folder
        key, secret = KEYS.values()
        identity = {"name": "tests", "credentials": [{"accessKey": key, "secretKey": secret}]}
        identity["actions"] = ["Admin", "Read", "List", "Write"]
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        with contextlib.ExitStack() as stack:
            held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)]
            ports = [own.getsockname()[1] for own in held]
        names = [
            f"{part}.port{kind}"
            for part in ("s3", "master", "volume", "filer")
            for kind in ("", ".grpc")
        ]
        self._ports = [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
        self.endpoint = f"http://127.0.0.1:{ports[0]}"
        self._process = None

    def client(self):
        """Call `use_s3` first."""
        config = Config(
            retries={"total_max_attempts": 1}, request_checksum_calculation="when_required"
        )
        return botocore.session.get_session().create_client("s3", config=config)

    def start(self):
        options = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.config=s3.json", "-dir=."]
        options += ["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256", "-volume.max=64"]
        options += ["-master.telemetry=false", "-volume.minFreeSpace=0"]
        with open(self._folder / "log", "ab") as log:
            command = [self._program, "server", *options, *self._ports]
            self._process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        client, deadline = self.client(), time.monotonic() + 120
        while True:
            try:
                if not client.list_buckets()["Buckets"]:
                    client.create_bucket(Bucket="bucket")
                client.put_object(Bucket="bucket", Key="ready", Body=bytes(1 << 16))
                return
            except Exception:
                if time.monotonic() > deadline or self._process.poll() is not None:
                    self.kill()
                    raise
                time.sleep(0.2)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def names(self, prefix):
        found = self.client().list_objects_v2(Bucket="bucket", Prefix=f"{prefix}/")
        return sorted(own["Key"].removeprefix(f"{prefix}/") for own in found.get("Contents", ()))
