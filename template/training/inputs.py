"""Finding a spec's inputs on this machine, and pinning them so that the spec means the same on any other."""

from pathlib import Path

from template.errors import WaggleError
from template.spec import Data, Spec
from template.training.dataset import INDEX_FILE, Dataset
from template.training.prepare.text import prepare_text, python_library


def find_data(spec: Spec, given: Path | None, scratch: Path) -> Path:
    """The folder of shards to use: `given`, the spec's own, or its built-in corpus prepared in `scratch`."""
    if given is not None:
        return given
    if spec.data.path is not None:
        return Path(spec.data.path)
    if spec.data.corpus is None:
        raise WaggleError(f"The run {spec.name} has no data of its own. Use `waggle data prepare`, then pass --data.")
    if not (scratch / INDEX_FILE).exists():
        prepare_text(python_library(), scratch)
    return scratch


def pin(spec: Spec, dataset: Dataset) -> Spec:
    """The spec with its data named by digest alone."""
    return spec.model_copy(update={"data": Data(digest=dataset.index.digest)})
