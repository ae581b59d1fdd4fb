"""Train a TorchRec DLRM on the first half of a Criteo file: python train.py DATA OUT_DIR"""

import itertools
import math
import sys
from pathlib import Path

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

DENSE, SPARSE = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]
ROWS, DIM, BATCH, MOST_LINES = 2003, 16, 100, 100_000


def read(path):
    """Lines as lists of fields: half to train on now, most of the rest for later, and a tenth held out."""
    with open(path) as file:
        lines = [line.rstrip("\r\n").split("\t") for line in itertools.islice(file, MOST_LINES)]
    half, held = len(lines) // 2, len(lines) * 9 // 10
    return lines[:half], lines[half:held], lines[held:]


def new_model():
    tables = [EmbeddingBagConfig(ROWS, DIM, name, feature_names=[name]) for name in SPARSE]
    return DLRM(EmbeddingBagCollection(tables), len(DENSE), [64, DIM], [64, 32, 1])


def logits(model, lines):
    dense = torch.tensor([[math.log(int(field or 0) + 4) for field in line[1:14]] for line in lines])
    ids = torch.tensor([[int(field or "0", 16) % ROWS for field in line[14:]] for line in lines]).T.flatten()
    return model(dense, KeyedJaggedTensor(SPARSE, ids, lengths=torch.ones_like(ids))).squeeze(1)


def scores(model, lines):
    return logits(model, lines).sigmoid().detach().numpy()


def train(model, optimizer, lines):
    for start in range(0, len(lines), BATCH):
        batch = lines[start : start + BATCH]
        clicks = torch.tensor([float(line[0]) for line in batch])
        model.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(logits(model, batch), clicks).backward()
        optimizer.step()


if __name__ == "__main__":
    torch.manual_seed(0)
    (now, _, held_out), out, model = read(sys.argv[1]), Path(sys.argv[2]), new_model()
    train(model, torch.optim.Adagrad(model.parameters(), lr=0.02), now)
    out.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), out / "model.pt")
    (out / "holdout.tsv").write_text("".join("\t".join(line) + "\n" for line in held_out))
    (out / "scores.txt").write_text("".join(f"{score:.8f}\n" for score in scores(model, held_out)))
    print(f"trained on {len(now):,} rows; wrote model.pt, holdout.tsv and scores.txt to {out}")
