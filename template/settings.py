"""One operator's own business, from flags, then the environment, then `.env`. Never hashed, never sent."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from inspect import Parameter, Signature
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import typer
from dotenv import dotenv_values
from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    IPvAnyAddress,
    IPvAnyNetwork,
    SecretStr,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from template.errors import WaggleError, describe, suggest
from template.spec import AnyCase, Url

KEEP_LOGS_MB = 1024
AUTO_SWITCH = bool | None  # the type of a switch that is left to Waggle when unset, and can be given `false`

Port = Annotated[int, Field(ge=1, le=65535)]
Positive = Annotated[int, Field(ge=1)]
PrecisionChoice = Annotated[Literal["auto", "fp32", "bf16", "fp16"], AnyCase]
WebAddress = Annotated[Url, Field(max_length=200), BeforeValidator(lambda url: url.strip().rstrip("/"))]
TOKENS = {"HF_TOKEN", "WANDB_API_KEY"}


def option(flags: str, variables: str, default: Any, description: str) -> Any:
    """A setting with its flags and its environment variables, each separated by spaces."""
    return Field(
        default,
        validation_alias=AliasChoices(*variables.split()),
        description=description,
        json_schema_extra={"flags": flags, "variables": variables},
    )


def _make_private(file: Path) -> None:
    """Where this user may not, the file is someone else's to guard."""
    with suppress(OSError):
        if (mode := file.stat().st_mode) & 0o077:
            file.chmod(mode & 0o700)


def take_up_secrets() -> None:
    """Keep other users from reading a `.env` that holds a key, and copy its tokens to the environment.

    The Hub's and W&B's clients read them there. They have no flags, which `ps` would show.
    """
    with suppress(UnicodeDecodeError):  # which the settings report
        given = {name.upper(): value for name, value in dotenv_values(".env", encoding="utf-8-sig").items() if value}
        if given.keys() & {*TOKENS, "BUCKET_SECRET"}:
            _make_private(Path(".env"))
        for name in given.keys() & TOKENS:
            os.environ.setdefault(name, given[name])


def host_of(url: str) -> str:
    return re.sub(r"://(?:[^/]*@)?([^/?#]*).*", r"://\1", url)


def _is_flag(word: str) -> bool:
    return re.match(r"-[^\d.]", word) is not None  # a negative number is a value


def _for_typer(argv: Sequence[str], types: Mapping[str, Any]) -> Iterator[str]:
    """The command line as typer needs it, given each flag's type. Raises WaggleError for a value that is out of place.

    typer has no flag whose value is optional, and it would take the next flag for a value that was left out.
    """
    for word, following in pairwise([*argv, "--"]):
        flag, has_value, _ = word.partition("=")
        if has_value and types.get(flag) is bool:
            raise WaggleError(f"argument {flag}: it takes no value. See --help.")
        if word in types and types[word] is not bool and _is_flag(following):
            if types[word] != AUTO_SWITCH:
                raise WaggleError(f"argument {word}: expected one argument. See --help.")
            word += "=true"
        yield "--help" if word == "-h" else word


class Options(BaseSettings):
    """A group of settings that can read itself from a command line."""

    model_config = SettingsConfigDict(
        env_file=".env", env_file_encoding="utf-8-sig", env_ignore_empty=True, extra="ignore", frozen=True
    )

    @classmethod
    def names(cls, kind: str) -> dict[str, list[str]]:
        """Each field's "flags" or "variables"."""
        extras: dict[str, Any] = {name: field.json_schema_extra for name, field in cls.model_fields.items()}
        return {name: extra[kind].split() for name, extra in extras.items()}

    @classmethod
    def _parameter(cls, name: str, flags: Sequence[str], variable: str) -> Parameter:
        """A setting as a parameter of a typer command. Its value stays text, for pydantic to check."""
        field = cls.model_fields[name]
        usual = f" Default: {field.default}." if not field.is_required() and field.default else ""
        is_switch = field.annotation is bool
        metavar = None if is_switch else "[false]" if field.annotation == AUTO_SWITCH else "X"
        text = f"{field.description}{usual} [{variable}]"
        declared = typer.Option(None, *flags, metavar=metavar, help=text, show_default=False)
        return Parameter(name, Parameter.KEYWORD_ONLY, default=declared, annotation=bool if is_switch else str)

    @classmethod
    @cache
    def _command(cls) -> Any:
        """A typer command that takes this group's flags, and leaves any other word in its context's `args`."""

        def command() -> None:
            pass

        variables = cls.names("variables")
        parameters = [cls._parameter(name, own, variables[name][0]) for name, own in cls.names("flags").items() if own]
        command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        app = typer.Typer(add_completion=False, rich_markup_mode=None)
        app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(command)
        return typer.main.get_command(app)

    @classmethod
    def parse(cls, argv: Sequence[str], program: str = "waggle", others: Sequence[str] = ()) -> Self:
        """Read the settings, with flags from `argv`. `others` are the command's own flags, for suggestions.

        Raises WaggleError for a flag or a value that is wrong or missing. With --help it prints the flags and exits.
        """
        flags = cls.names("flags")
        variables = cls.names("variables")
        types = {flag: cls.model_fields[name].annotation for name, own in flags.items() for flag in own}
        try:
            context = cls._command().make_context(program, list(_for_typer(argv, types)))
        except typer.Exit:
            sys.exit()
        if context.args:
            flag = context.args[0].partition("=")[0]
            raise WaggleError(f"There is no flag {flag}. {suggest(flag, [*others, *types])}")
        given = {variables[name][0]: value for name, value in context.params.items() if value is not None}
        if "NETWORK" in given:  # a network named by flag also beats an endpoint from the environment
            given.setdefault("CHAIN_ENDPOINT", None)
        labels = {v: f"{flags[name][0]} (or {v})" for name in flags if flags[name] for v in variables[name]}
        try:
            return cls(**given)
        except UnicodeDecodeError as error:
            raise WaggleError(".env is not UTF-8 text. Save it as UTF-8.") from error
        except ValidationError as error:
            raise WaggleError(describe(error, lambda key: labels.get(key.upper(), key)) + ". See --help.") from error


class Subnet(Options):
    """Which subnet, on which chain."""

    netuid: Annotated[int, Field(ge=1, lt=4096)] = option("--netuid", "NETUID", ..., "The subnet's number.")
    network: Annotated[str | None, AnyCase] = option(
        "--subtensor.network", "NETWORK BT_NETWORK", None, "finney (mainnet), test or local."
    )
    chain_endpoint: str | None = option(
        "--subtensor.chain_endpoint", "CHAIN_ENDPOINT", None, "A ws://, wss:// or devnet:// URL, in place of a network."
    )

    @property
    def is_named(self) -> bool:
        return bool(self.netuid and (self.chain_endpoint or self.network))

    @property
    def endpoint(self) -> str:
        """The chain to use. There is no default, so a typing slip never lands on mainnet."""
        if chosen := self.chain_endpoint or self.network:
            return chosen
        raise WaggleError("No chain is named. Pass --subtensor.network test (or finney), or set NETWORK in .env.")


class Account(Subnet):
    """Whose hotkey."""

    wallet_name: str = option("--wallet.name", "WALLET_NAME BT_WALLET", "default", "The wallet.")
    wallet_hotkey: str = option("--wallet.hotkey", "WALLET_HOTKEY BT_WALLET_HOTKEY", "default", "Its hotkey.")
    wallet_path: Path = option(
        "--wallet.path", "WALLET_PATH BT_WALLET_PATH", Path("~/.bittensor/wallets"), "The folder of wallets."
    )


class Compute(Options):
    """How this machine trains. None of it changes a result by more than rounding."""

    device: Annotated[str, AnyCase] = option(
        "--neuron.device", "WAGGLE_DEVICE", "auto", "cpu, cuda, cuda:N, or auto for CUDA when present."
    )
    threads: Positive | None = option("--neuron.threads", "WAGGLE_THREADS", None, "CPU threads; all cores if unset.")
    micro_batch: Positive | None = option(
        "--neuron.micro_batch", "WAGGLE_MICRO_BATCH", None, "Rows in one forward pass; found at the start if unset."
    )
    precision: PrecisionChoice = option(
        "--neuron.precision", "WAGGLE_PRECISION", "auto", "For training: fp32, bf16, fp16, or auto for the fastest."
    )
    score_precision: PrecisionChoice = option(
        "--neuron.score_precision",
        "WAGGLE_SCORE_PRECISION",
        "auto",
        "Validators: the one to try for measuring updates. fp32 takes over wherever it would blur a score.",
    )
    gradient_checkpointing: bool | None = option(
        "--neuron.gradient_checkpointing",
        "WAGGLE_GRADIENT_CHECKPOINTING",
        None,
        "Trade compute for memory; if unset, where a row does not fit without it.",
    )
    compile: bool | None = option(
        "--neuron.compile", "WAGGLE_COMPILE", None, "Run each layer through torch.compile; where it pays if unset."
    )
    parallel: Annotated[Literal["ddp", "fsdp"], AnyCase] = option(
        "--neuron.parallel", "WAGGLE_PARALLEL", "ddp", "How torchrun's ranks share the model: ddp or fsdp."
    )
    model: Path | None = option("--neuron.model", "WAGGLE_MODEL", None, "Where the run's local base model is.")
    checkpoints: Annotated[Positive | Literal["all"], AnyCase] = option(
        "--neuron.checkpoints", "WAGGLE_CHECKPOINTS", 3, "How many checkpoints to keep beside the best, or all."
    )


class Planning(Subnet, Compute):
    """For `waggle plan`, which reads a subnet's rules if one is named."""

    netuid: Annotated[int, Field(ge=0, lt=4096)] = option("--netuid", "NETUID", 0, "The subnet's number.")


class Storage(Options):
    """A node's own bucket. Its keys have no flags, which `ps` would show."""

    bucket_name: str | None = option("--bucket.name", "BUCKET_NAME", None, "An S3, R2 or MinIO bucket to upload to.")
    bucket_endpoint: WebAddress | None = option("--bucket.endpoint", "BUCKET_ENDPOINT", None, "The URL of its S3 API.")
    bucket_url: WebAddress | None = option(
        "--bucket.url", "BUCKET_URL", None, "The URL under which anyone can read its objects."
    )
    bucket_region: str = option("--bucket.region", "BUCKET_REGION", "us-east-1", "Its region.")
    bucket_key_id: SecretStr | None = option("", "BUCKET_KEY_ID", None, "The ID of its access key.")
    bucket_secret: SecretStr | None = option("", "BUCKET_SECRET", None, "That key's secret.")

    @model_validator(mode="after")
    def _whole_bucket(self) -> Self:
        needed = ("bucket_name", "bucket_endpoint", "bucket_url", "bucket_key_id", "bucket_secret")
        if 0 < len(missing := [name.upper() for name in needed if getattr(self, name) is None]) < len(needed):
            raise ValueError(f"the bucket also needs {', '.join(missing)}. Add that to .env")
        return self


class Tracking(Options):
    """Where each round's figures are sent, and how much of the logs is kept."""

    wandb_project: str | None = option("--wandb.project", "WANDB_PROJECT", None, "Send each round to this W&B project.")
    wandb_name: str | None = option("--wandb.run_name", "WANDB_NAME", None, "The W&B run's name.")
    wandb_offline: bool = option("--wandb.offline", "WANDB_OFFLINE", False, "Only write W&B's files, to sync later.")
    wandb_off: bool = option("--wandb.off", "WANDB_OFF", False, "No W&B, even if a project is set.")
    tensorboard_dir: Path | None = option("--tensorboard.dir", "TENSORBOARD_DIR", None, "Write TensorBoard files here.")
    keep_logs_mb: Annotated[int, Field(ge=16)] = option(
        "--logging.keep_mb", "WAGGLE_KEEP_LOGS_MB", KEEP_LOGS_MB, "MiB of each log's history to keep, compressed."
    )


class Monitoring(Tracking):
    """The trackers and logs, and where a neuron serves its metrics."""

    metrics_ip: IPvAnyAddress = option("--metrics.ip", "METRICS_IP", "127.0.0.1", "Where Prometheus can scrape.")
    metrics_port: Annotated[int, Field(ge=0, le=65535)] = option(
        "--metrics.port", "METRICS_PORT", 9091, "Its port; 0 for any that is free."
    )
    metrics_off: bool = option("--metrics.off", "METRICS_OFF", False, "Serve no metrics.")


class Training(Compute, Tracking):
    """All that `waggle train` can be told."""


class Onlooking(Subnet):
    """For commands that look at a subnet with no wallet."""

    private_buckets: IPvAnyNetwork | None = option(
        "--bucket.allow", "BUCKET_ALLOW", None, "A private network, such as 10.0.0.0/8, that others' buckets may be in."
    )


class Fetching(Onlooking, Compute):
    """For commands that look at a subnet with no wallet, and also download its model."""


class Settings(Account, Onlooking, Compute, Storage, Monitoring):
    """Everything that a neuron can be told."""

    ip: IPvAnyAddress = option("--axon.ip", "AXON_IP", "0.0.0.0", "The address to listen on.")
    port: Port = option("--axon.port --dht.port", "AXON_PORT", 8091, "The TCP port to listen on.")
    external_ip: IPvAnyAddress | None = option(
        "--axon.external_ip --dht.ip", "AXON_EXTERNAL_IP", None, "The address to publish; this machine's if public."
    )
    external_port: Port | None = option(
        "--axon.external_port", "AXON_EXTERNAL_PORT", None, "The port to publish, if it is mapped."
    )
    initial_peers: str | None = option(
        "--neuron.initial_peers",
        "WAGGLE_INITIAL_PEERS",
        None,
        "Multiaddresses, separated by commas, that replace those peers' published addresses.",
    )
    auxiliary: bool = option("--neuron.auxiliary", "WAGGLE_AUXILIARY", False, "Miners: reduce and serve, never train.")
    dir: Path | None = option(
        "--neuron.dir", "WAGGLE_DIR", None, "For logs and state; ~/.waggle/NETUID/HOTKEY if unset."
    )
    charter: Path | None = option(
        "--neuron.charter", "WAGGLE_CHARTER", None, "Validators: a file that `waggle run` signed."
    )
    data: Path | None = option("--neuron.data", "WAGGLE_DATA", None, "The run's prepared shards, if you have them.")
    cache_mb: Annotated[int, Field(ge=256)] = option(
        "--neuron.cache_mb", "WAGGLE_CACHE_MB", 6144, "MiB of fetched training shards to keep."
    )
    batch: Positive | None = option(
        "--neuron.batch",
        "WAGGLE_BATCH",
        None,
        "Miners: rows in a step, up to max_batch; the most that a round has time for if unset.",
    )
    progress_seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)] = option(
        "--neuron.progress_seconds",
        "WAGGLE_PROGRESS_SECONDS",
        600,
        "The least time between two saves of a round's training, from which a restart goes on.",
    )
    keep_rounds: Annotated[int, Field(ge=2)] = option(
        "--neuron.keep_rounds", "WAGGLE_KEEP_ROUNDS", 3, "Rounds whose updates stay on disk."
    )
    last_round: Positive | None = option("--neuron.last_round", "WAGGLE_LAST_ROUND", None, "Exit after this round.")
    disable_set_weights: bool = option(
        "--neuron.disable_set_weights", "WAGGLE_DISABLE_SET_WEIGHTS", False, "Validators: score, but set no weights."
    )
    share_mbps: Annotated[float, Field(ge=0, allow_inf_nan=False)] = option(
        "--neuron.share_mbps",
        "WAGGLE_SHARE_MBPS",
        40,
        "Validators: Mbit/s for strangers who take the model; 0 for none.",
    )
    auto_update: bool = option(
        "--neuron.auto_update", "WAGGLE_AUTO_UPDATE", False, "Move to each new release of this checkout's remote."
    )
    update_minutes: Annotated[float, Field(gt=0, allow_inf_nan=False)] = option(
        "--neuron.update_minutes", "WAGGLE_UPDATE_MINUTES", 30, "The time between two looks for a new release."
    )
    debug: bool = option("--logging.debug", "WAGGLE_DEBUG", False, "Log each transfer.")
    trace: bool = option("--logging.trace", "WAGGLE_TRACE", False, "Log hivemind's own detail as well.")

    def folder(self, hotkey: str) -> Path:
        return (self.dir or Path("~/.waggle", str(self.netuid), hotkey)).expanduser()

    def shown(self) -> str:
        """What was set, as flags. Keys have no flag, and an endpoint is cut to its host, since it can hold one."""
        flags = self.names("flags")
        values = self.model_dump(exclude_unset=True, exclude_none=True)
        words = {name: host_of(str(value)) if "://" in str(value) else value for name, value in values.items()}
        return " ".join(f"{flags[name][0]}={word}" for name, word in words.items() if flags[name])
