"""Run within an empty network namespace: two Ray nodes and MinIO, and a job on them. Prints what came of it."""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.minio import running_minio

SIOCSIFFLAGS = 0x8914
UP = 0x1


def waggle(*words):
    return subprocess.run([sys.executable, "-m", "template.cli", *words], capture_output=True, text=True)


def digest(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])["digest"]


def main(corpus, folder):
    fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", UP))
    with running_minio(folder / "minio") as minio, tempfile.TemporaryDirectory() as sockets:
        os.environ.update(minio.aws_variables, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        os.environ.update(RAY_TMPDIR=sockets, RAY_AUTH_MODE="disabled")
        from ray.cluster_utils import Cluster

        bucket = minio.new_bucket()["BUCKET_NAME"]
        minio.client.put_object(Bucket=bucket, Key="in/a.jsonl", Body=corpus.read_bytes())
        minio.client.put_object(Bucket=bucket, Key="broken.jsonl", Body=b'{"text": "a"}\n{')
        node = {"num_cpus": 1, "object_store_memory": 80 << 20, "include_dashboard": False}
        cluster = Cluster(initialize_head=True, head_node_args=node)
        try:
            cluster.add_node(**node)
            flags = ["--out", f"s3://{bucket}/out", "--cluster", cluster.address, "--json"]
            refusal = waggle("data", "prepare", f"s3://{bucket}/broken.jsonl", *flags).stderr
            made = digest(waggle("data", "prepare", f"s3://{bucket}/in", *flags))
        finally:
            cluster.shutdown()
        shown = digest(waggle("data", "show", f"s3://{bucket}/out", "--rows", "0", "--json"))
        left = {key.split("/")[1] for key in minio.keys({"BUCKET_NAME": bucket}) if key.startswith("out/")}
    print(json.dumps({"digests": [made, shown], "left": sorted(left), "refusal": refusal}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
