"""Exchange of calibration results between the ranks of `torch.distributed`."""

import os
import time
from typing import cast

import torch.distributed as dist

from ..errors import EdgequantError
from .upstream import get_default_store

TIMEOUT_VARIABLE = "EDGEQUANT_DISTRIBUTED_TIMEOUT"
DEFAULT_TIMEOUT_SECONDS = 60.0
_POLL_SECONDS = 0.02


def is_distributed() -> bool:
    """Return whether this process is one of several ranks."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def wait_for_all_ranks() -> None:
    """Block until every rank makes this call, or raise an `EdgequantError` after the timeout.

    It counts arrivals in the store. A collective would not do: it could pair with an unrelated
    barrier on the other ranks, and it leaves the process group unusable after a timeout.
    """
    store, world_size = get_default_store(), dist.get_world_size()
    timeout = float(os.environ.get(TIMEOUT_VARIABLE, DEFAULT_TIMEOUT_SECONDS))
    key, deadline = "edgequant/arrivals", time.monotonic() + timeout
    round_index = (store.add(key, 1) - 1) // world_size
    while (missing_count := (round_index + 1) * world_size - store.add(key, 0)) > 0:
        if time.monotonic() > deadline:
            store.add(key, -1)
            raise EdgequantError(
                f"torch.distributed is initialized, but {missing_count} of {world_size} ranks did "
                f"not quantize within {timeout:g} s. Quantize on every rank, or pass "
                f"distributed=False to ignore the process group. {TIMEOUT_VARIABLE} sets the "
                "timeout in seconds."
            )
        time.sleep(_POLL_SECONDS)


def gather_from_all_ranks[T](value: T) -> list[T]:
    """Return each rank's `value`, in rank order. Call `wait_for_all_ranks` first."""
    values: list[T | None] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return cast(list[T], values)
