from collections import namedtuple

import torch

from edgequant.program.signature import Signature
from helpers.harness import Net

Detection = namedtuple("Detection", ["boxes", "scores"])


def test_outputs_have_the_models_names():
    model = Net(lambda m, x: (x + 1, {"logits": x * 2, "aux": [x - 1]}, Detection(-x, x.exp())))
    names = Signature(torch.export.export(model, (torch.zeros(2),))).output_names
    assert names == ["output 0", "1.logits", "1.aux.0", "2.boxes", "2.scores"]
