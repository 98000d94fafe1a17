import re
from pathlib import Path

import pytest

from template.errors import WaggleError
from template.settings import Settings
from tests.kit import ROOT


def test_a_flag_beats_the_environment_which_beats_the_file(monkeypatch):
    Path(".env").write_text("NETUID=1\nWALLET_NAME=file\nWALLET_HOTKEY=file\nAXON_PORT=1\n")
    monkeypatch.setenv("BT_WALLET", "environment")
    monkeypatch.setenv("BT_WALLET_HOTKEY", "environment")
    settings = Settings.parse(["--wallet.hotkey", "flag", "--dht.port=9"])
    assert (settings.netuid, settings.wallet_name, settings.wallet_hotkey) == (1, "environment", "flag")
    assert settings.port == 9


def test_an_ordinary_env_file_reads_as_the_clean_one():
    Path(".env").write_bytes("\ufeffnetuid = 7\r\n\r\nexport Network='Test'\r\nAXON_PORT=\r\nHF_TOKEN=x\r\n".encode())
    settings = Settings.parse([])
    assert (settings.netuid, settings.endpoint, settings.port) == (7, "test", 8091)


def test_a_network_flag_beats_an_endpoint_in_the_file():
    Path(".env").write_text("NETUID=1\nCHAIN_ENDPOINT=wss://chain.invalid\n")
    assert Settings.parse(["--subtensor.network", "test"]).endpoint == "test"


def test_no_slip_falls_to_mainnet():
    Path(".env").write_text("NETUID=1\nNETWROK=test\n")
    with pytest.raises(WaggleError, match=r"--subtensor\.network"):
        _ = Settings.parse([]).endpoint


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--netuid 1 --wallet.nmae x", "Did you mean --wallet.name"),
        ("--netuid 1 --subtensor.net test", "Did you mean --subtensor.network"),
        ("", r"--netuid \(or NETUID\): Field required"),
        ("--netuid 1 --axon.port 70000", "--axon.port"),
        ("--netuid 1 --axon.external_ip nowhere", "--axon.external_ip"),
        ("--netuid", "expected one argument"),
    ],
)
def test_a_wrong_flag_is_named(argv, message):
    with pytest.raises(WaggleError, match=message):
        Settings.parse(argv.split())


def test_the_example_file_names_every_setting():
    named = set(re.findall(r"^(?:# )?([A-Z_]+)=", (ROOT / ".env.example").read_text(), re.M))
    assert named >= {names[0] for names in Settings.names("variables").values()}
