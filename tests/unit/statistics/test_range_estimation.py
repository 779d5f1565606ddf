import math

import pytest
import torch

from edgequant.planning.groups import SharedQParamsGroup
from edgequant.scheme import INT8, INT16
from edgequant.statistics.histogram import merge_histograms
from edgequant.statistics.range_estimation import estimate_qparams
from edgequant.statistics.tensor_statistics import ChannelStatistics
from helpers.accuracy import create_histogram


def estimate_range(batches, scheme=INT8, **options):
    group = SharedQParamsGroup("x", "activation", scheme, **options)
    return estimate_qparams(create_histogram(*batches), group)


def test_a_heavy_tail_is_clipped_in_int8_and_covered_in_int16():
    data = torch.distributions.Laplace(0.0, 1.0).sample((32, 30000))
    assert 8 < estimate_range(data).float_range[1] < data.max()
    assert estimate_range(data, INT16).float_range[1] > data.max()


def test_a_range_ends_where_its_consumer_saturates():
    low, high = estimate_range(10 * torch.randn(8, 4096), within=(-3.0, math.inf)).float_range
    assert low == pytest.approx(-3, abs=0.2)
    assert high > 30


def test_infinite_mask_values_are_ignored():
    data = torch.randn(8, 4096).index_fill(1, torch.arange(0, 4096, 3), -math.inf)
    assert estimate_range(data).abs_max < 6


def test_few_values_get_room_for_unseen_ones():
    data = torch.randn(12, 2)
    assert estimate_range(data).float_range[1] > 1.3 * data.max()


@pytest.mark.parametrize(
    ("step", "ends"), [(1.0, (0, 256)), (1 / 255, (0, 200)), (0.58, (-90, 20))]
)
def test_values_on_a_lattice_are_represented_exactly(step, ends):
    qparams = estimate_range(torch.randint(*ends, (16, 128)) * step)
    values = torch.arange(*ends) * step
    torch.testing.assert_close(qparams.fake_quantize(values), values)


def test_merged_histograms_equal_one_of_all_the_batches():
    data = torch.randn(6, 1000)
    merged = merge_histograms([create_histogram(*data[:2]), create_histogram(*data[2:])])
    whole = create_histogram(*data)
    assert torch.equal(merged.counts, whole.counts)
    assert (merged.top_maxima, merged.batch_count) == (whole.top_maxima, 6)


def test_a_rarely_active_channel_keeps_headroom_but_a_small_one_does_not():
    def estimate_abs_max(samples):
        channels = ChannelStatistics()
        for sample in samples:
            channels.add_sample(sample, sample, 0)
        return channels.estimated_abs_max

    sparse = (torch.randn(1012, 256) - 1.5).relu()
    is_clipped = sparse[12:] > 2 * estimate_abs_max(sparse[:12])
    assert is_clipped[:, sparse[:12].any(0)].float().mean() < 0.001
    assert estimate_abs_max((torch.rand(12, 2) + 1) * torch.tensor([1.0, 0.01]))[1] < 0.03
