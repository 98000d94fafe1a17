"""The inputs that a run's folder keeps, so that its checkpoints can be evaluated and exported by themselves."""

from template.protocol import DataIndex
from template.spec import Spec
from template.storage.blobs import KEPT, PUBLIC, Blobs
from template.training.dataset import Dataset


def keep_inputs(blobs: Blobs, dataset: Dataset) -> None:
    index = dataset.index
    blobs.put(index.encode(), PUBLIC)
    for blob in (*index.validation, *index.test, *index.tokenizer_files.values()):
        blobs.put(dataset.read(blob), KEPT)


def kept_inputs(blobs: Blobs, spec: Spec) -> Dataset:
    """The spec's data, with only its held-out rows and its tokenizer."""
    return Dataset(DataIndex.decode(blobs.get(str(spec.data.digest))), lambda blob: blobs.get(blob.digest))
