"""Builds the specs of a `QuantizationConfig`, and converts a config to a `Format`."""

from dataclasses import replace
from typing import Protocol

import torch
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantizer import QuantizationSpec

from ..backend.target import Target
from ..errors import EdgequantError
from ..scheme import Format, Scheme


class QuantizationSpecs(Protocol):
    """What is read of torchao's `QuantizationConfig`, or of Arm's."""

    @property
    def input_activation(self) -> QuantizationSpec: ...

    @property
    def weight(self) -> QuantizationSpec | None: ...


type Config = QuantizationSpecs | None

_PER_CHANNEL_QSCHEMES = (torch.per_channel_symmetric, torch.per_channel_affine)


def create_specs(
    activation_range: tuple[int, int],
    weight_range: tuple[int, int],
    *,
    is_per_channel: bool,
    is_qat: bool = False,
    is_dynamic: bool = False,
) -> tuple[QuantizationSpec, QuantizationSpec | None, QuantizationSpec, None]:
    """Return the first four fields of a config: the input, output, weight and bias specs.

    Their observers only mark QAT, since edgequant calibrates with its own.
    """
    is_int16 = activation_range[1] > torch.iinfo(torch.uint8).max
    observer = pt2e.PlaceholderObserver if is_dynamic else pt2e.HistogramObserver
    activation = QuantizationSpec(
        torch.int16 if is_int16 else torch.int8,
        pt2e.FakeQuantize if is_qat else observer,
        *activation_range,
        qscheme=torch.per_tensor_symmetric if is_int16 else torch.per_tensor_affine,
        is_dynamic=is_dynamic,
    )
    weight = QuantizationSpec(
        torch.int8,
        pt2e.PerChannelMinMaxObserver if is_per_channel else pt2e.MinMaxObserver,
        *weight_range,
        qscheme=torch.per_channel_symmetric if is_per_channel else torch.per_tensor_symmetric,
        ch_axis=0,
    )
    return activation, None if is_dynamic else activation, weight, None


def is_qat_config(config: Config) -> bool:
    """Return whether a config is for QAT. Arm's have no `is_qat`, so the observer decides."""
    if config is None:
        return False
    observer = config.input_activation.observer_or_fake_quant_ctr()
    return getattr(config, "is_qat", False) or isinstance(observer, pt2e.FakeQuantizeBase)


def convert_config_to_format(config: QuantizationSpecs, target: Target) -> Format:
    """Return a format with the config's ranges and the requirements of the nearest preset."""
    if not isinstance(getattr(config, "input_activation", None), QuantizationSpec):
        raise EdgequantError(
            "A config must be None, or a QuantizationConfig with a QuantizationSpec for its "
            f"input activation; this is a {type(config).__name__} without one."
        )
    activation = _convert_spec_to_scheme(config.input_activation)
    presets = sorted(target.presets.values(), key=lambda preset: -preset.weight.bits)
    base = next((preset for preset in presets if _has_same_kind(preset, activation)), None)
    if base is None:
        raise EdgequantError(
            f"edgequant has no {'dynamic' if activation.dynamic else 'static'} {activation.dtype} "
            f"activations on {target.name}. Its presets: {', '.join(target.presets)}."
        )
    weight = base.weight
    if config.weight:
        weight = replace(_convert_spec_to_scheme(config.weight), symmetric=True)
    # Dynamic kernels take only per-channel weights, which are never less accurate.
    weight = replace(weight, per_channel=weight.per_channel or activation.dynamic)
    format = replace(base, activation=activation, weight=weight)
    # Weights of fewer bits inherit the requirements of the preset that has them.
    for preset in presets:
        if preset.weight.bits == weight.bits < base.weight.bits and not preset.weight.group_size:
            is_same_kind = _has_same_kind(preset, activation)
            name = preset.name if is_same_kind else f"{base.name}-w{weight.bits}"
            requirements = (*preset.requires, *base.requires)
            return replace(format, name=name, requires=requirements, fallback=base.name)
    return format


def _has_same_kind(preset: Format, activation: Scheme) -> bool:
    own = preset.activation
    return own.dtype == activation.dtype and own.dynamic == activation.dynamic


def _convert_spec_to_scheme(spec: QuantizationSpec) -> Scheme:
    if spec.dtype not in (torch.int8, torch.uint8, torch.int16):
        raise EdgequantError(f"edgequant quantizes to int8 and int16, not to {spec.dtype}.")
    dtype_info = torch.iinfo(spec.dtype)
    low = dtype_info.min if spec.quant_min is None else spec.quant_min
    high = dtype_info.max if spec.quant_max is None else spec.quant_max
    if not dtype_info.min <= low < high <= dtype_info.max:
        raise EdgequantError(f"The range {low} to {high} does not fit {spec.dtype}.")
    return Scheme(
        spec.dtype,
        low,
        high,
        symmetric=spec.qscheme == torch.per_tensor_symmetric,
        dynamic=spec.is_dynamic,
        per_channel=spec.qscheme in _PER_CHANNEL_QSCHEMES,
    )
