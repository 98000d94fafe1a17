"""A real MinIO on loopback, which scripts/test.sh installs."""

import json
import os
import secrets
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import botocore.session

from template.devnet.processes import reserved_port
from tests.kit import tool, wait_until


@dataclass(frozen=True)
class Minio:
    url: str
    secret: str

    @property
    def client(self):
        keys = {"aws_access_key_id": "operator", "aws_secret_access_key": self.secret}
        return botocore.session.get_session().create_client("s3", "us-east-1", endpoint_url=self.url, **keys)

    @property
    def aws_variables(self):
        keys = {"AWS_ACCESS_KEY_ID": "operator", "AWS_SECRET_ACCESS_KEY": self.secret}
        return keys | {"AWS_ENDPOINT_URL": self.url, "AWS_EC2_METADATA_DISABLED": "true"}

    def new_bucket(self):
        """The settings, as variables, of a bucket whose objects anyone may read."""
        name, client = f"bucket-{secrets.token_hex(4)}", self.client
        client.create_bucket(Bucket=name)
        rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": f"arn:aws:s3:::{name}/*"}
        client.put_bucket_policy(Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))
        places = {"BUCKET_NAME": name, "BUCKET_ENDPOINT": self.url, "BUCKET_URL": f"{self.url}/{name}"}
        return places | {"BUCKET_KEY_ID": "operator", "BUCKET_SECRET": self.secret}

    def keys(self, bucket):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket["BUCKET_NAME"])
        return {entry["Key"] for page in pages for entry in page.get("Contents", ())}

    def ready(self):
        with suppress(OSError):
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"{self.url}/minio/health/cluster"
            ).close()
            return True
        return False


@contextmanager
def running_minio(folder):
    with reserved_port() as port:
        server = Minio(f"http://127.0.0.1:{port}", secrets.token_hex(16))
        options = {"ROOT_USER": "operator", "ROOT_PASSWORD": server.secret, "BROWSER": "off", "UPDATE": "off"}
        environment = os.environ | {f"MINIO_{name}": value for name, value in options.items()} | {"HOME": str(folder)}
        command = [tool("minio"), "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "data"]
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            try:
                wait_until(server.ready, 120)
                yield server
            finally:
                process.kill()
