"""Object stores on loopback: SeaweedFS, a Cloud Storage emulator, and a proxy that breaks connections."""

import json
import os
import secrets
import shutil
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import botocore.config
import botocore.exceptions
import botocore.session
import fsspec
import pytest

from tests.support.ports import free_port

KEY, SECRET = "dummy-key", "dummy-secret-2f9c"
_REFUSALS = {"busy": "503 Service Unavailable", "denied": "403 Forbidden", "unknown": "501 Not Implemented"}
_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


class Server:
    """An S3 server, seen through botocore alone."""

    def __init__(self, port):
        self.port, self.endpoint = port, f"http://127.0.0.1:{port}"
        config = botocore.config.Config(retries={"max_attempts": 0}, proxies={})
        session = botocore.session.get_session()
        session.set_credentials(KEY, SECRET)
        self.client = session.create_client("s3", "us-east-1", endpoint_url=self.endpoint, config=config)

    def objects(self, url):
        """The size of each object under a URL, by its relative key."""
        bucket, _, prefix = url.partition("://")[2].partition("/")
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=f"{prefix}/")
        return {item["Key"][len(prefix) + 1 :]: item["Size"] for page in pages for item in page.get("Contents", [])}

    def uploads(self, url):
        """The unfinished uploads under a URL."""
        bucket, _, prefix = url.partition("://")[2].partition("/")
        listed = self.client.list_multipart_uploads(Bucket=bucket).get("Uploads", [])
        return [upload["Key"] for upload in listed if upload["Key"].startswith(f"{prefix}/")]

    def copy_in(self, folder, url):
        bucket, _, prefix = url.partition("://")[2].partition("/")
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.client.put_object(
                    Bucket=bucket, Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes()
                )

    def read(self, url):
        bucket, _, key = url.partition("://")[2].partition("/")
        return self.client.get_object(Bucket=bucket, Key=key)["Body"].read()


@contextmanager
def seaweedfs():
    weed = shutil.which("weed", path=f"{sys.prefix}/seaweedfs/bin{os.pathsep}{os.environ['PATH']}")
    assert weed, f"Install the S3 server: micromamba create -p {sys.prefix}/seaweedfs -c conda-forge seaweedfs"
    ports = {flag: free_port() for flag in _PORTS}
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w") as log:
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        user = {"name": "tests", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        Path(folder, "s3.json").write_text(json.dumps({"identities": [user]}))
        flags = ports | {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false", "dir": folder}
        flags |= {"s3": "true", "s3.config": f"{folder}/s3.json", "s3.port.iceberg": 0, "master.raftHashicorp": "true"}
        flags |= {"filer.localSocket": f"{folder}/filer.sock", "s3.localSocket": f"{folder}/s3.sock"}
        flags |= {"volume.max": 50, "master.volumeSizeLimitMB": 1000, "volume.minFreeSpace": "100MiB"}
        command = [weed, "server", *(f"-{flag}={value}" for flag, value in flags.items())]
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            server, deadline = Server(ports["s3.port"]), time.monotonic() + 90
            while not _accepts_writes(server.client):
                assert process.poll() is None and time.monotonic() < deadline, Path(log.name).read_text()[-3000:]
                time.sleep(0.2)
            server.pid = process.pid
            yield server
        finally:
            process.kill()
            process.wait()
            for port in ports.values():
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink()


def _accepts_writes(client):
    with suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
        if not client.list_buckets()["Buckets"]:
            client.create_bucket(Bucket="runs")
        return client.put_object(Bucket="runs", Key="ready", Body=b"ready")


@pytest.fixture(scope="session")
def s3_server():
    with seaweedfs() as server:
        yield server


@pytest.fixture
def s3_url(s3_server, monkeypatch, tmp_path):
    """An empty folder on the server, with dummy credentials in the environment."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "OSS_"))]:
        monkeypatch.delenv(name)
    values = {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "ENDPOINT_URL": s3_server.endpoint}
    values |= {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1"}
    values |= {"CONFIG_FILE": f"{tmp_path}/aws-config", "SHARED_CREDENTIALS_FILE": f"{tmp_path}/aws-credentials"}
    for name, value in values.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    return f"s3://runs/{secrets.token_hex(4)}"


@pytest.fixture
def gs_url(monkeypatch):
    from gcp_storage_emulator.server import create_server

    port = free_port()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "true")
    monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
    with create_server("127.0.0.1", port, in_memory=True, default_bucket="runs"):
        yield "gs://runs/a"


@pytest.fixture
def oss_url(s3_url, s3_server, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    for name, value in {"ENDPOINT": s3_server.endpoint, "ACCESS_KEY_ID": KEY, "ACCESS_KEY_SECRET": SECRET}.items():
        monkeypatch.setenv(f"OSS_{name}", value)
    return s3_url.replace("s3", "oss", 1)


class Proxy(socketserver.ThreadingTCPServer):
    """Passes HTTP on to a loopback port. `rule(request_line)` gives None, or where to cut the connection:
    "request" (part way through its body), "answer" (before any of it) or "body" (part way through the answer's).
    With "busy", "denied" or "unknown", it answers 503, 403 or 501 itself.
    """

    daemon_threads, request_queue_size = True, 64

    def __init__(self, port, rule):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.rule, self.cuts = port, rule, []
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def finish_request(self, client, address):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as server:
            plan = {"cut": None}
            threading.Thread(target=self._pump, args=(server, client, plan, False), daemon=True).start()
            self._pump(client, server, plan, True)

    def _pump(self, source, sink, plan, outward):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if outward and data.startswith((b"GET /", b"PUT /", b"POST /", b"HEAD /", b"DELETE /")):
                    line = data.partition(b"\r\n")[0].decode()
                    plan.update(cut=self.rule(line), line=line, passed=0)
                if outward and (status := _REFUSALS.get(plan["cut"])):
                    source.sendall(f"HTTP/1.1 {status}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode())
                    break
                if plan["cut"] in (["request"] if outward else ["answer", "body"]):
                    plan["passed"] += len(data)
                    if plan["cut"] == "answer" or plan["passed"] > 100_000:
                        self.cuts.append((plan["cut"], plan["line"]))
                        break
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
