import json
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path

import pytest
from bittensor._transport.codec import RuntimeCodec


@pytest.fixture(scope="session")
def golden():
    """The real runtime's metadata and versions, which scripts/test.sh fetches with the SDK's source."""
    name = f"bittensor-{version('bittensor')}"
    with tarfile.open(Path(sys.prefix, "sdk-source", f"{name}.tar.gz")) as archive:
        return json.load(archive.extractfile(f"{name}/tests/fixtures/golden.json"))


@pytest.fixture(scope="session")
def runtime(golden):
    raw = bytes.fromhex(golden["metadata"]["v15_hex"].removeprefix("0x"))
    versions = {key: golden["network"][key] for key in ("spec_version", "transaction_version")}
    return RuntimeCodec(raw[raw.index(b"meta") :], **versions)
