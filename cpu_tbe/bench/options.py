"""The options that benchmarks share. A dataclass among a benchmark's parameters stands for its fields."""

import os
import sys
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import llvmlite.binding as llvm
import numpy as np
from typer import BadParameter, Option

from cpu_tbe.bench import SEED, has

Isa = StrEnum("Isa", ["native", "avx512", "avx2", "generic"])
Distribution = StrEnum("Distribution", ["uniform", "zipf"])


def _use_isa(isa: Isa) -> Isa:
    """Numba and FBGEMM read their settings when they are imported, so the command starts again with them."""
    settings = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""} if isa is Isa.generic else {}
    if isa in (Isa.avx512, Isa.avx2):
        features = llvm.get_host_cpu_features()
        if not features.get("avx512f" if isa is Isa.avx512 else "avx2"):
            raise BadParameter(f"this CPU has no {isa.value}")
        if isa is Isa.avx2:
            features.update({name: False for name in features if name.startswith(("avx512", "avx10", "amx"))})
        settings = {"NUMBA_CPU_FEATURES": features.flatten(), "FBGEMM_ENABLE_INSTRUCTIONS": isa.upper()}
    if not settings.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | settings)
    return isa


IsaOption = Annotated[Isa, Option(callback=_use_isa, help="Instruction set, for the peer too unless generic.")]
Threads = Annotated[int, Option(min=1, help="Threads for our side.")]
Seconds = Annotated[float, Option(min=0.001, help="Timed work for each contender in each case.")]
Peer = Annotated[bool, Option(help="Also run the peer, if it is installed.")]
Seed = Annotated[int, Option(min=0, help="Of the synthetic tables, ids and drawn shapes.")]
Rounds = Annotated[int, Option(min=1, help="The median is reported.")]
Folder = Annotated[Path | None, Option(exists=True, file_okay=False, help="For scratch files, on the disk to measure.")]


@dataclass(frozen=True)
class Run:
    threads: Threads = 1
    isa: IsaOption = Isa.native
    peer: Peer = True
    seconds: Seconds = 0.4
    seed: Seed = SEED

    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    def with_peer(self, *modules: str) -> bool:
        """Whether it is wanted, and these are installed."""
        return self.peer and has(*modules)


@dataclass(frozen=True)
class Zoo:
    """Which imported models are measured, and on what requests."""

    zoo: Annotated[list[str] | None, Option(help="A model or group, such as modern; repeatable.")] = None
    float_layers: Annotated[bool, Option(help="Use --dense-format fp32, and keep the peers to floats.")] = False
    int8_layers: Annotated[bool, Option(help="Use --dense-format int8, and let the peers use int8.")] = False
    batch: Annotated[list[int] | None, Option(min=1, help="Candidates, or a DLRM's rows; repeatable.")] = None
    users: Annotated[list[int] | None, Option(min=2, help="A batch with a row for each; repeatable.")] = None
    rows: Annotated[int | None, Option(min=1, help="Rows in each table.")] = None
    distribution: Annotated[Distribution, Option(help="How ids are drawn.")] = Distribution.zipf
    exports: Annotated[Path | None, Option(help="Keep ONNX files here, for runs with the same --rows and --seed.")] = (
        None
    )

    @property
    def layers(self) -> str:
        if self.float_layers and self.int8_layers:
            raise BadParameter("give --float-layers or --int8-layers, not both")
        return "fp32" if self.float_layers else "int8" if self.int8_layers else "default"
