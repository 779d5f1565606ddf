"""A compiler's figures, kept on each delegate by the lowering that produced it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch.fx import GraphModule

if TYPE_CHECKING:
    from executorch.exir.lowered_backend_module import LoweredBackendModule

_META_KEY = "edgequant_estimate"


@dataclass(frozen=True)
class DelegateEstimate:
    """What a compiler reports for one delegate.

    Attributes:
        cycles: The estimated cycles of one call.
        sram_bytes: The SRAM that the accelerator uses during the call.
        flash_bytes: The size of the weights and the command stream.
        unplanned_scratch_bytes: The RAM that the delegate needs during the call, in addition to
            ExecuTorch's planned arena.
    """

    cycles: float
    sram_bytes: int
    flash_bytes: int
    unplanned_scratch_bytes: int


def set_delegate_estimate(delegate: LoweredBackendModule, estimate: DelegateEstimate) -> None:
    delegate.meta = (delegate.meta or {}) | {_META_KEY: estimate}


def iterate_delegate_estimates(module: GraphModule) -> Iterator[DelegateEstimate]:
    """Yield the estimates of the delegates of a lowered graph that have one."""
    from executorch.exir.lowered_backend_module import get_lowered_backend_modules

    for delegate in get_lowered_backend_modules(module):
        if _META_KEY in (delegate.meta or {}):
            yield delegate.meta[_META_KEY]


def sum_delegate_estimates(module: GraphModule) -> dict[str, float]:
    """Return `cycles`, `sram_kib` and `flash_kib` of a lowered graph.

    Delegates run one at a time and reuse their SRAM, so `sram_kib` is a maximum.
    """
    estimates = list(iterate_delegate_estimates(module))
    return {
        "cycles": sum(estimate.cycles for estimate in estimates),
        "sram_kib": max((estimate.sram_bytes for estimate in estimates), default=0) / 1024,
        "flash_kib": sum(estimate.flash_bytes for estimate in estimates) / 1024,
    }
