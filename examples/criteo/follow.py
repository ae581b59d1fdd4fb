"""Keep training, and push the changed rows to the server: python follow.py DATA OUT_DIR URL"""

import sys
from pathlib import Path

import torch
from train import DENSE, SPARSE, new_model, read, scores, train

import cpu_tbe

ROUNDS = 4

(_, later, held_out), model = read(sys.argv[1]), new_model()
model.load_state_dict(torch.load(Path(sys.argv[2], "model.pt")))
# An update changes table rows, so only they are trained here. New dense layers need a new snapshot.
tables = {name: bag.weight for name, bag in model.sparse_arch.embedding_bag_collection.embedding_bags.items()}
optimizer = torch.optim.Adagrad(tables.values(), lr=0.02)
watched = held_out[:500]
requests = [dict(zip(DENSE + SPARSE, line[1:], strict=True)) for line in watched]

with cpu_tbe.Client(sys.argv[3], "ctr") as client:
    for number in range(ROUNDS):
        before = {name: weights.detach().clone() for name, weights in tables.items()}
        train(model, optimizer, later[number * len(later) // ROUNDS : (number + 1) * len(later) // ROUNDS])
        changed = {name: (weights != before[name]).any(1).nonzero()[:, 0] for name, weights in tables.items()}
        wanted = scores(model, watched)
        stale = abs(client.predict(requests).predictions - wanted).max()
        reply = client.update({name: (ids, tables[name].detach()[ids]) for name, ids in changed.items()})
        fresh = abs(client.predict(requests).predictions - wanted).max()
        print(f"revision {reply['revision']}: {reply['rows']:,} rows; gap to the trainer {stale:.5f} -> {fresh:.5f}")
