"""Tests against PyTorch, FBGEMM and TorchRec. `make parity` installs them; without them nothing here is collected."""

import importlib.util

if not all(map(importlib.util.find_spec, ("torch", "fbgemm_gpu", "torchrec"))):
    collect_ignore_glob = ["*"]
