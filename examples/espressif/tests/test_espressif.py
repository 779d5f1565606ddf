import torch
from edgequant_espressif import ESP32

from edgequant.testing import conformance

test_conformance = conformance(ESP32, {torch.ops.aten.mean: lambda x: x.mean((2, 3))})
