"""Finding a spec's inputs on this machine, and pinning them so that the spec means the same on any other."""

import sysconfig
from pathlib import Path

from template.errors import WaggleError
from template.spec import Spec
from template.training import hub
from template.training.dataset import INDEX_FILE, Dataset
from template.training.model import model_folder
from template.training.prepare.pipeline import Recipe, prepare


def find_data(spec: Spec, given: Path | None, scratch: Path) -> Path:
    """The folder of shards to use: `given`, the spec's own, or its built-in corpus prepared in `scratch`."""
    if given is not None:
        return given
    if spec.data.path is not None:
        return Path(spec.data.path)
    if spec.data.corpus is None:
        raise WaggleError(f"The run {spec.name} has no data of its own. Use `waggle data prepare`, then pass --data.")
    if not (scratch / INDEX_FILE).exists():
        prepare(sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")), scratch, Recipe(max_length=64))
    return scratch


def located(spec: Spec, model: Path | None) -> Spec:
    """A pinned spec with its local model where this operator says that it is."""
    return spec.changed(model={"path": str(model.expanduser().resolve())}) if model and spec.model.digest else spec


def pin(spec: Spec, dataset: Dataset) -> Spec:
    """The spec with its data named by digest, and its model by commit or digest. A local model keeps its path."""
    spec = spec.changed(data={"digest": dataset.index.digest, "path": None, "corpus": None})
    if spec.model.architecture:
        return spec
    folder = model_folder(spec.model)
    return spec.changed(model={"revision": folder.name} if spec.model.hub else {"digest": hub.folder_digest(folder)})
