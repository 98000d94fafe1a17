"""Building a model under FSDP, of whose matrices a rank holds only its own rows."""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import safetensors
import torch
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.initialization import no_init_weights

from template.training.model import CausalLM, blocks, load_whole

log = logging.getLogger(__name__)


class _Hollow:
    """A parameter that has its shape and no memory, and this rank's rows of it."""

    def __init__(self, parameter: Tensor, rank: int, ranks: int) -> None:
        most = -(-len(parameter) // ranks)
        self.whole = parameter.detach()
        self.rows = slice(min(rank * most, len(parameter)), min((rank + 1) * most, len(parameter)))
        self.kept = self.whole[self.rows].clone()
        self.whole.untyped_storage().resize_(0)

    def fill(self) -> None:
        """Give it memory, with zeros in the other ranks' rows."""
        self.whole.untyped_storage().resize_(self.whole.nbytes)
        self.whole.data.zero_()[self.rows] = self.kept

    def empty(self) -> None:
        self.kept.copy_(self.whole[self.rows])
        self.whole.untyped_storage().resize_(0)


class OwnRows(TorchDispatchMode):
    """Within this block, a new matrix is whole only for the length of each operation on it.

    The model is made by its own code, with the same random numbers as on one rank, so its weights do not depend on the
    number of ranks. Before the model is used outside the block, `shard` must hand its rows over to FSDP.
    """

    def __init__(self, rank: int, ranks: int) -> None:
        super().__init__()
        self._rank = rank
        self._ranks = ranks
        self._hollow: dict[torch.UntypedStorage, _Hollow] = {}
        self._busy = False

    def __enter__(self) -> Self:
        self._hook = nn.modules.module.register_module_parameter_registration_hook(self._adopt)
        super().__enter__()
        return self

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        self._hook.remove()

    @contextmanager
    def _looking_away(self) -> Iterator[None]:
        before = self._busy
        self._busy = True
        try:
            yield
        finally:
            self._busy = before

    def _adopt(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        storage = parameter.untyped_storage()
        alone = storage.resizable() and storage.nbytes() == parameter.nbytes
        if parameter.ndim > 1 and parameter.is_cpu and alone and not self._busy:
            with self._looking_away():
                self._hollow[storage] = _Hollow(parameter, self._rank, self._ranks)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        storages = {each.untyped_storage() for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)}
        touched = [] if self._busy else [self._hollow[storage] for storage in storages if storage in self._hollow]
        for hollow in touched:
            hollow.fill()
        result = op(*args, **kwargs or {})
        for hollow in touched:
            hollow.empty()
        return result

    def load(self, folder: Path, config: "transformers.PreTrainedConfig") -> CausalLM:
        """A pretrained model, of whose files only this rank's rows are read."""
        with torch.random.fork_rng([]), no_init_weights():
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
        model.tie_weights()
        with self._looking_away(), torch.no_grad():
            if self._read(model, folder):
                return model
            log.warning("transformers has to convert this model's files, so each rank loads all of them at first")
            self._hollow.clear()
            return load_whole(folder, config)

    def _read(self, model: CausalLM, folder: Path) -> bool:
        """False unless the files hold every tensor under the model's own name for it, and in its shape."""
        names = ["model.safetensors"]
        if not (folder / names[0]).exists():
            listed = json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"]
            names = sorted({Path(name).name for name in listed.values()})
        tensors = model.state_dict(keep_vars=True)
        unread = set(tensors.values())  # tied ones count once
        with ExitStack() as stack:
            for file in (stack.enter_context(safetensors.safe_open(folder / name, "pt")) for name in names):
                for name in file.keys():  # noqa: SIM118 - it is no dict
                    tensor = tensors.get(name, tensors.get(f"{model.base_model_prefix}.{name}"))
                    if tensor not in unread or list(tensor.shape) != file.get_slice(name).get_shape():
                        continue
                    unread.remove(tensor)
                    if (hollow := self._hollow.get(tensor.untyped_storage())) is None:
                        tensor.copy_(file.get_tensor(name))
                    elif len(hollow.kept):
                        hollow.kept.copy_(file.get_slice(name)[hollow.rows])
        return not unread

    def shard(self, model: CausalLM, mesh: DeviceMesh) -> None:
        """One block at a time, so that no more than one is ever whole."""
        for module in (*blocks(model), model):
            for parameter in module.parameters():
                if type(parameter) is nn.Parameter and (hollow := self._hollow.pop(parameter.untyped_storage(), None)):
                    hollow.fill()
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        self._hollow.clear()
