"""`waggle run`: the subnet owner's commands. Each takes --netuid and the --wallet and --subtensor flags of a neuron."""

import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import TypeAdapter, ValidationError

from template.cli.common import MORE_FLAGS, DataOption, settings_of
from template.errors import Setback, WaggleError
from template.files import write_atomically
from template.process import run_until_stopped
from template.protocol import Charter
from template.report.logs import as_text
from template.settings import Account, WebAddress
from template.spec import load_spec

if TYPE_CHECKING:
    from template.chain.keys import Wallet
    from template.operator.enquiry import Visit

app = typer.Typer(help="For the subnet's owner: start, amend or end a run.", no_args_is_help=True)


def _url(text: str) -> str:
    try:
        return str(TypeAdapter(WebAddress).validate_python(text))
    except ValidationError as error:
        raise WaggleError("--data-url takes the URL that `waggle data publish` printed.") from error


SpecArgument = Annotated[str, typer.Argument(help="A TOML file, or the name of a shipped run.")]
DataUrl = Annotated[str | None, typer.Option(metavar="URL", parser=_url, help="What `waggle data publish` printed.")]
FromRound = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The first round under it; the next if unset.")]
Out = Annotated[Path, typer.Option(help="Where a copy of the signed spec goes.")]
CHARTER = Path("charter.json")


def _save(charter: Charter, out: Path) -> None:
    write_atomically(out, charter.encode())
    print(f"Signed charter {charter.digest}, and saved it as {out}")


def _issue(account: Account, out: Path, sign: Callable[["Visit", "Wallet"], Awaitable[Charter]]) -> None:
    """Sign a charter, save it, and hand it to every validator."""
    from template.chain.keys import open_wallet
    from template.operator.enquiry import Visit
    from template.operator.owner import hand_over

    async def issue(owner: "Wallet") -> None:
        async with Visit.open(account.endpoint, account.netuid) as visit:
            if visit.metagraph.owner != owner.hotkey:
                raise WaggleError(f"The subnet's owner is {visit.metagraph.owner}. Name that hotkey's wallet.")
            _save(charter := await sign(visit, owner), out)
            refusals = await hand_over(visit, charter)
        for uid, refusal in refusals.items():
            print(f"UID {uid} took it" if refusal is None else f"UID {uid} did not take it: {as_text(refusal)}")
        if None not in refusals.values():
            raise Setback(f"No validator took it. Try again, or start one with: --neuron.charter {out}")

    run_until_stopped(issue(open_wallet(account)))


@app.command(context_settings=MORE_FLAGS)
def start(
    context: typer.Context,
    spec: SpecArgument,
    data: DataOption = None,
    data_url: DataUrl = None,
    from_round: FromRound = 0,
    from_state: Annotated[
        str | None, typer.Option(metavar="HASH", help="Start from this earlier state's weights, or from the latest.")
    ] = None,
    out: Out = CHARTER,
) -> None:
    """Start a run, in place of any that is going. With no chain named, only sign it."""
    account = settings_of(context, Account)
    loaded = load_spec(spec)
    state = from_state and from_state.lower()
    if data is None and loaded.data.path is None:
        raise WaggleError("Validators need the very shards that the run names. Prepare them, and pass --data.")
    if state is not None and not re.fullmatch("latest|[0-9a-f]{64}", state):
        raise WaggleError("--from-state takes the word latest, or a whole state hash from a validator's log.")

    from template.chain.keys import open_wallet
    from template.data.dataset import Dataset
    from template.operator.owner import sign_charter

    dataset = Dataset.open(data or Path(str(loaded.data.path)))
    terms = {"data_url": data_url, "from_round": from_round}
    charter = sign_charter(loaded, dataset, open_wallet(account), account.netuid, state=state, **terms)
    if not (account.network or account.chain_endpoint):
        _save(charter, out)
        print(f"Start a validator with: --neuron.charter {out} --neuron.data {data or loaded.data.path}")
        return

    async def sign(visit: "Visit", owner: "Wallet") -> Charter:
        return charter

    _issue(account, out, sign)


@app.command(context_settings=MORE_FLAGS)
def amend(
    context: typer.Context,
    spec: SpecArgument,
    data: Annotated[Path | None, typer.Option(help="Other prepared shards; the run keeps its own if unset.")] = None,
    data_url: DataUrl = None,
    from_round: FromRound = 0,
    out: Out = CHARTER,
) -> None:
    """Change the spec of the run that is going. Its state and standings carry over."""
    account = settings_of(context, Account)
    loaded = load_spec(spec)

    from template.data.dataset import Dataset
    from template.operator.owner import sign_amendment

    async def sign(visit: "Visit", owner: "Wallet") -> Charter:
        current, index = await visit.run()
        dataset = Dataset(index, lambda _: b"") if data is None else Dataset.open(data)
        if (dataset.index.vocabulary, dataset.index.vocab_size) != (index.vocabulary, index.vocab_size):
            raise WaggleError(f"The run's data was tokenized with {index.tokenizer}. Prepare the new data with it too.")
        url = data_url or (current.data_url if dataset.index == index else None)
        return sign_amendment(current, loaded, dataset, owner, data_url=url, from_round=from_round)

    _issue(account, out, sign)


@app.command(context_settings=MORE_FLAGS)
def end(context: typer.Context, from_round: FromRound = 0, out: Out = CHARTER) -> None:
    """End the run. Until another starts, no one trains and the weight is burned."""
    account = settings_of(context, Account)

    from template.operator.owner import sign_ending

    async def sign(visit: "Visit", owner: "Wallet") -> Charter:
        return sign_ending((await visit.run())[0], owner, from_round)

    _issue(account, out, sign)
