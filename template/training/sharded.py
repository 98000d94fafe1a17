"""Moving between whole tensors and those that FSDP has spread over ranks."""

from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


def whole(tensor: Tensor) -> Tensor:
    """If it is sharded, every rank must ask at once."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def laid_out_like(parameter: Tensor, values: Tensor) -> Tensor:
    """`values`, which every rank holds whole, on the parameter's device and cut as the parameter is."""
    if isinstance(parameter, DTensor):
        return distribute_tensor(values, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return values.to(parameter.device)
