"""NCCL, played by gloo. It takes only what NCCL takes: dense tensors on this rank's own card."""

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from pretend_cuda.runtime import runtime

COLLECTIVES = {"all_reduce", "broadcast", "reduce", "all_gather", "gather", "scatter", "all_gather_into_tensor"}
COLLECTIVES |= {"reduce_scatter", "reduce_scatter_tensor", "all_to_all", "all_to_all_single"}
COLLECTIVES |= {"all_gather_single", "reduce_scatter_single"}


def _card_of_group(group):
    """The card that the group is bound to, or None for one that really is gloo."""
    return _bound.get(group or dist.group.WORLD)


_bound = {}


def check(tensors, cards, group):
    if not (own := _card_of_group(group)):
        return
    if not cards:
        raise RuntimeError("No backend type associated with device type cpu")
    if cards != [own]:
        raise dist.DistBackendError(
            f"Tensor found on device {cards[-1].device} but backend constrained to {own.device}"
        )
    if any(tensor.is_sparse or tensor.dtype == torch.int16 for tensor in tensors):
        raise RuntimeError("NCCL takes neither sparse tensors nor those of int16")


def install():
    init_group, get_backend, object_device = dist.init_process_group, dist.get_backend, c10d._get_object_coll_device

    def init_process_group(backend, *arguments, device_id=None, **options):
        init_group("gloo", *arguments, **options)
        if backend == "nccl":
            card, uuids = runtime.card(device_id), [None] * dist.get_world_size()
            dist.all_gather_object(uuids, card.uuid)
            if len(set(uuids)) < len(uuids):
                raise dist.DistBackendError("NCCL error: invalid usage. Duplicate GPU detected")
            card.has_context = True
            _bound[dist.group.WORLD] = card

    dist.init_process_group = init_process_group
    dist.get_backend = lambda group=None: "nccl" if _card_of_group(group) else get_backend(group)
    # Pickled objects travel on the calling thread's current card.
    c10d._get_object_coll_device = lambda group=None: "cuda" if _card_of_group(group) else object_device(group)
