"""Models and tokenizers from a folder or from the Hugging Face Hub, as plain files that run no code."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from template.errors import Setback, WaggleError

WEIGHT_FILES = ("config.json", "model*.safetensors", "model.safetensors.index.json")
TOKENIZER_FILES = ("*config.json", "*token*.json", "vocab.*", "merges.txt", "*.model", "*.jinja")


def _is_final(error: BaseException) -> bool:
    """Whether the name or the token is at fault, so that another try would fail too."""
    from huggingface_hub.errors import HFValidationError

    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, HFValidationError) or status in (400, 401, 403, 404):
        return True
    return error.__cause__ is not None and _is_final(error.__cause__)


@contextmanager
def hub_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except WaggleError:
        raise
    except Exception as error:  # the Hub's client passes on the exceptions of whichever HTTP library it uses
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        kind = WaggleError if _is_final(error) else Setback
        raise kind(f"Could not {doing}: {cause}. Check the name, the connection and HF_TOKEN.") from error


def download(repository: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """A folder, named for its commit, with the matching files. Never a local folder that shares the name."""
    from huggingface_hub import snapshot_download

    with hub_errors(f"get {repository} from the Hub"):
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))


def folder_digest(folder: Path) -> str:
    """Pins a local model, as a commit pins one on the Hub."""
    total = hashlib.sha256()
    for path in sorted({path for pattern in WEIGHT_FILES for path in folder.glob(pattern)}):
        with path.open("rb") as file:
            total.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()
