import functools
import gc

import pytest
import torch
from torch._export import utils as export_utils

from edgequant.targets.host import load_kernels

# Lowering makes millions of small objects, and spends a fifth of its time collecting them.
gc.set_threshold(100_000)
# Each lowering repeats this scan of the dispatcher 250 times, which is a quarter of its time.
export_utils._materialize_cpp_cia_ops = functools.cache(export_utils._materialize_cpp_cia_ops)


@pytest.fixture(autouse=True)
def _reset_global_state():
    export_utils._materialize_cpp_cia_ops.cache_clear()
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _weight_cache():
    """Run XNNPACK programs as the Android and iOS builds of ExecuTorch do."""
    load_kernels()
    from executorch.runtime import Runtime

    Runtime.get().backend_registry.set_option("XnnpackBackend", {"weight_cache_enabled": True})
