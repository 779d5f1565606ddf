"""A small network, and quantization-aware training of it."""

import torch
import torch.nn.functional as F
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e

from helpers.harness import randomize_batch_norm


def create_network():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, bias=False), randomize_batch_norm(nn.BatchNorm2d(8)), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(0.02), nn.Linear(128, 8)),
    )


def prepare_for_training(quantizer, model, example):
    return prepare_qat_pt2e(quantizer.preprocess(torch.export.export(model, example)), quantizer)


def train_student(student, teacher, data):
    optimizer = torch.optim.Adam(student.parameters(), 1e-3)
    for (x,) in data:
        optimizer.zero_grad()
        F.mse_loss(student(x), teacher(x).detach()).backward()
        optimizer.step()
