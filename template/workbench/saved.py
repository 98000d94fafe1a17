"""Finding and loading a saved model: a run's checkpoint, an export, any other model's folder, or a model on the Hub."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import safetensors.torch

from template.data import hub
from template.data.dataset import Dataset, NotHeld
from template.data.paths import PathName
from template.data.tokenizers import stored_tokenizer
from template.errors import BadMessage, WaggleError
from template.report.journal import node_folder
from template.settings import Compute
from template.spec import Inner, Model, Spec
from template.storage.blobs import Blobs
from template.storage.checkpoints import About, Checkpoints, kept_inputs, read_about, read_group
from template.training.learner import Learner
from template.training.model import check_tokenizer, located, model_folder

ABOUT_FILE = "waggle.json"
INPUTS_FOLDER = ".waggle"  # in an export: rows to measure it on, which are never pushed
ADAPTER_FILE = "adapter_model.safetensors"
ANY_RECIPE = Inner(lr=1e-3, steps=1, batch=1, max_batch=1)  # for a model that is only measured


@dataclass(frozen=True)
class Saved:
    """A checkpoint, loaded into a learner."""

    about: About
    dataset: Dataset  # as far as its folder keeps it
    learner: Learner

    @classmethod
    def open(cls, folder: Path, compute: Compute, *, best: bool = False, round_number: int | None = None) -> Self:
        """Load a checkpoint from the folder of a devnet, a neuron or `waggle train`."""
        folder = node_folder(folder)
        path = Checkpoints(folder).choose(best=best, round_number=round_number).resolve()
        about = read_about(path)
        dataset = kept_inputs(Blobs(folder / "blobs"), about.spec)
        learner = Learner(located(about.spec, compute.model), dataset.index, compute)
        learner.load(learner.flat(read_group(path, "weights")))
        return cls(about, dataset, learner)

    def on(self, dataset: Dataset, compute: Compute) -> Self:
        """The same model with other held-out rows. Raises WaggleError unless they suit it."""
        own = self.dataset.index
        if (dataset.index.vocabulary, dataset.index.vocab_size) != (own.vocabulary, own.vocab_size):
            raise WaggleError(f"The run's data was tokenized with {own.tokenizer}. Prepare that data with it too.")
        if dataset.index.max_length <= own.max_length:
            return replace(self, dataset=dataset)
        learner = Learner(self.learner.spec, dataset.index, compute)  # which checks that it can take longer rows
        learner.load(self.learner.weights())
        return replace(self, dataset=dataset, learner=learner)

    @property
    def has_held_out(self) -> bool:
        """False for a model that comes from a miner or a stranger."""
        try:
            return bool(self.dataset.held_out(self.dataset.index.validation, 1))
        except NotHeld:
            return False

    def tokenizer(self) -> Any:
        return stored_tokenizer(self.dataset.index, self.dataset.read)


def _exported_about(folder: Path) -> About | None:
    try:
        return About.decode((folder / ABOUT_FILE).read_bytes()) if (folder / ABOUT_FILE).exists() else None
    except BadMessage as error:
        raise WaggleError(f"{folder / ABOUT_FILE}: {error}. Export the model again, or remove that file.") from error


@dataclass(frozen=True)
class ModelSource:
    """A model that has been found, and is not loaded yet."""

    folder: Path
    is_a_run: bool
    best: bool = False
    round_number: int | None = None

    @classmethod
    def find(cls, given: Path, *, best: bool = False, round_number: int | None = None) -> Self:
        repository, _, revision = str(given).partition("@")
        if not given.exists() and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository) and not given.parent.exists():
            given = hub.download(repository, revision or None, [*hub.WEIGHT_FILES, *hub.TOKENIZER_FILES, ABOUT_FILE])
        is_a_run = not any((given / name).exists() for name in ("config.json", ADAPTER_FILE))
        if not is_a_run and (best or round_number):
            raise WaggleError(f"{given} holds one model, so it takes no --best, and no --round but 0.")
        return cls(given, is_a_run, best, round_number)

    @property
    def plain_folder(self) -> Path | None:
        """The folder from which transformers can load the model as it is, if there is one."""
        return None if self.is_a_run or self.round_number == 0 or (self.folder / ADAPTER_FILE).exists() else self.folder

    @property
    def has_rows(self) -> bool:
        """Whether the model comes with rows of its own."""
        return self.is_a_run or (self.folder / INPUTS_FOLDER).exists()

    def _from_a_run(self, compute: Compute, dataset: Dataset | None) -> Saved:
        folder = node_folder(self.folder)
        checkpoints = Checkpoints(folder)
        if self.round_number != 0 or self.best or any(read_about(path).round == 0 for path in checkpoints.saved()[:1]):
            saved = Saved.open(folder, compute, best=self.best, round_number=self.round_number)
        else:
            about = read_about(checkpoints.choose())
            saved = _at_the_start(about, kept_inputs(Blobs(folder / "blobs"), about.spec), compute)
        return saved if dataset is None else saved.on(dataset, compute)

    def _adapted(self, about: About, dataset: Dataset, compute: Compute) -> Saved:
        import peft

        learner = Learner(located(about.spec, compute.model), dataset.index, compute)
        peft.set_peft_model_state_dict(learner.model, safetensors.torch.load_file(self.folder / ADAPTER_FILE))
        return Saved(about, dataset, learner)

    def load(self, compute: Compute, data: PathName | None = None) -> Saved:
        """Load the model, with the held-out rows of `data` or else its own. Raises WaggleError."""
        dataset = None if data is None else Dataset.open(data)
        if self.is_a_run:
            return self._from_a_run(compute, dataset)
        about = _exported_about(self.folder)
        if dataset is None and about is not None and self.has_rows:
            dataset = kept_inputs(Blobs(self.folder / INPUTS_FOLDER), about.spec)
        if dataset is None:
            raise WaggleError(f"{self.folder} holds no rows to measure it on. Pass --data with prepared shards.")
        if self.plain_folder is not None:
            spec = Spec(name="model", rounds=1, model=Model(path=str(self.folder)), inner=ANY_RECIPE)
            check_tokenizer(model_folder(spec.model), spec.model, dataset)
            return Saved(about or About(spec=spec, round=0), dataset, Learner(spec, dataset.index, compute))
        if about is None:
            raise WaggleError(f"{self.folder} has no {ABOUT_FILE} to say what it began as. Name a model that is whole.")
        if about.spec.model.architecture is None:
            base = located(about.spec, compute.model).model
            check_tokenizer(model_folder(base), base, dataset)
        return (
            _at_the_start(about, dataset, compute) if self.round_number == 0 else self._adapted(about, dataset, compute)
        )


def _at_the_start(about: About, dataset: Dataset, compute: Compute) -> Saved:
    """The untrained model, as the spec builds it."""
    learner = Learner(located(about.spec, compute.model), dataset.index, compute)
    return Saved(About(spec=about.spec, round=0), dataset, learner)
