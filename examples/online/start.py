"""Convert the untrained model: python start.py"""

import torch
from model import Ratings

import cpu_tbe.torch

rows = torch.tensor([0, 1, 2])
cpu_tbe.torch.convert(Ratings(), "out/ratings/1", args=(rows, rows), config="model.toml")
