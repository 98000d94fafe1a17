import json
import subprocess
import sys

SCRIPT = """
import logging, pathlib, sys
from hivemind.p2p import P2P
from template.report.logs import start_logging

start_logging(pathlib.Path(sys.argv[1]))
for line in sys.argv[2:]:
    P2P._log_p2pd_message(line)
logging.getLogger("template.swarm").error("UID 7: use of closed network connection")
"""


def test_only_the_daemons_error_on_stopping_is_left_out(tmp_path):
    about = {"logger": "p2pd", "caller": "daemon.go:1", "level": "error", "ts": "2026-01-01T00:00:00.000Z"}
    errors = ("use of closed network connection", "too many open files")
    lines = [json.dumps(about | {"msg": "error accepting connection", "error": error}) for error in errors]
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path, *lines], check=True)
    daemon, own = (tmp_path / "neuron.log").read_text().splitlines()
    assert daemon.endswith("too many open files") and "UID 7" in own
