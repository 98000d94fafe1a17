import re
from pathlib import Path

import pytest

from template.errors import WaggleError
from template.settings import Settings, take_up_secrets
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
        ("--netuid 1 --wallet.name --neuron.auxiliary", "--wallet.name: expected one argument"),
        ("--netuid 1 --neuron.auxiliary=false", "--neuron.auxiliary: it takes no value"),
        ("--netuid 1 --neuron.auxiliary false", "There is no flag false"),
        ("--netuid 1 --neuron.share_mbps -1", "greater than or equal to 0"),
        ("--netuid 1 -hotkey x", "There is no flag -hotkey"),
    ],
)
def test_a_wrong_flag_is_named(argv, message):
    with pytest.raises(WaggleError, match=message):
        Settings.parse(argv.split())


def test_a_switch_that_is_not_given_is_left_to_the_environment(monkeypatch):
    monkeypatch.setenv("WAGGLE_AUXILIARY", "true")
    settings = Settings.parse(["--neuron.compile", "--netuid", "1", "--neuron.gradient_checkpointing", "false"])
    assert (settings.auxiliary, settings.compile, settings.gradient_checkpointing) == (True, True, False)
    assert "--logging.debug" not in settings.shown()


@pytest.mark.parametrize("flag", ["-h", "--help"])
def test_help_lists_each_flag_with_its_variable(flag, capsys):
    with pytest.raises(SystemExit) as stop:
        Settings.parse([flag], "waggle miner")
    shown = capsys.readouterr().out
    assert not stop.value.code and all(words in shown for words in ("waggle miner", "--dht.port", "[AXON_PORT]"))


def test_the_example_file_names_every_setting():
    named = set(re.findall(r"^(?:# )?([A-Z_]+)=", (ROOT / ".env.example").read_text(), re.M))
    assert named >= {names[0] for names in Settings.names("variables").values()}


@pytest.mark.parametrize(("line", "mode"), [("BUCKET_SECRET=abc", 0o600), ("NETUID=1", 0o644)])
def test_a_dotenv_that_holds_a_key_is_made_private(line, mode):
    (file := Path(".env")).write_text(line)
    file.chmod(0o644)
    take_up_secrets()
    assert file.stat().st_mode & 0o777 == mode
