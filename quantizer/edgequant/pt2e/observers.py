"""The modules that `prepare_pt2e` and `prepare_qat_pt2e` put at each annotation site."""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import FakeQuantizeBase, ObserverBase

from ..numerics.qparams import Grid, fake_quantize_dynamic
from ..numerics.weights import quantize_weight
from ..planning.groups import SharedQParamsGroup
from ..statistics.histogram import Histogram
from ..statistics.range_estimation import estimate_qparams

# In training, a range decays towards each batch's by at most this fraction. A batch with fewer
# than `_FULL_BATCH_ELEMENTS` values says less about the range, and moves it less.
MAX_RANGE_MOMENTUM = 0.05
_FULL_BATCH_ELEMENTS = 2**14


class GroupObserver:
    """Stands for one shared-qparams group. Only static activations need statistics."""

    group: SharedQParamsGroup

    def get_histogram(self) -> Histogram:
        raise NotImplementedError

    def estimate_qparams(self) -> Grid:
        return estimate_qparams(self.get_histogram(), self.group)

    def calculate_qparams(self, **kwargs: object) -> tuple[float, int]:
        """Return the scale and the zero point for the data so far. It changes nothing."""
        qparams = self.estimate_qparams()
        return qparams.scale, qparams.zero_point

    def convert(self, model: GraphModule, node: Node) -> None:
        """Leave the node: a backend's limits tie scales together, so the recorder converts all."""


class Observer(GroupObserver, ObserverBase):  # type: ignore[misc]
    """Collects a histogram, with each channel weighted by `importance` if that is known."""

    def __init__(
        self, group: SharedQParamsGroup, importance: Tensor | None, **spec: object
    ) -> None:
        super().__init__(group.scheme.dtype, group.scheme.dynamic)
        self.group, self.importance = group, importance
        self.histogram = Histogram() if group.is_calibrated else None

    def get_histogram(self) -> Histogram:
        return self.histogram or Histogram()

    def forward(self, x: Tensor) -> Tensor:
        if self.histogram:
            self.histogram.add_batch(
                x, None if self.importance is None else self.importance.to(x.device)
            )
        return x


class FakeQuantize(GroupObserver, FakeQuantizeBase):  # type: ignore[misc]
    """Quantizes in the forward pass, and passes gradients through where it did not clip."""

    # The lowest and the highest value. As a buffer it is saved in checkpoints, and
    # `DistributedDataParallel` keeps it equal on all ranks. Checkpoints depend on its name.
    ends: Tensor

    def __init__(self, group: SharedQParamsGroup, **spec: object) -> None:
        super().__init__()
        self.group = group
        self.register_buffer("ends", torch.tensor([torch.inf, -torch.inf]))

    def get_histogram(self) -> Histogram:
        histogram = Histogram()
        low, high = self.ends.tolist()
        if low <= high:
            histogram.top_negated_minima, histogram.top_maxima = [-low], [high]
            histogram.batch_count = 1
        return histogram

    def forward(self, x: Tensor) -> Tensor:
        group = self.group
        if group.is_calibrated and self.observer_enabled[0] and x.numel():
            self._update_range(x.detach())
        if not self.fake_quant_enabled[0] or group.kind == "bias":
            return x
        if group.kind == "weight":
            quantized = (
                quantize_weight(x.detach(), group.scheme, group.axis).dequantize().to(x.dtype)
            )
        elif group.scheme.dynamic:
            quantized = fake_quantize_dynamic(x.detach(), group.dynamic_axes)
        else:
            qparams = self.estimate_qparams()
            x = x.clamp(*qparams.float_range)
            quantized = qparams.fake_quantize(x.detach())
        return x + (quantized - x.detach())

    def _update_range(self, x: Tensor) -> None:
        """Grow the range to this batch's at once, and shrink it slowly."""
        batch_range = torch.stack(x.float().nan_to_num(0, 0, 0).aminmax())
        momentum = MAX_RANGE_MOMENTUM * min(x.numel() / _FULL_BATCH_ELEMENTS, 1.0)
        low, high = (
            self.ends.lerp(batch_range, momentum) if self.ends.isfinite().all() else batch_range
        )
        self.ends.copy_(torch.stack([low.minimum(batch_range[0]), high.maximum(batch_range[1])]))
