"""Pinning a spec's inputs, so that it means the same on any machine, and finding its model on this one."""

from pathlib import Path

from template.data import hub
from template.data.dataset import Dataset
from template.spec import Spec
from template.training.model import model_folder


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
