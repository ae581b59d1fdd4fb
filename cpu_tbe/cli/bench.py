"""`cpu-tbe bench`: the group, and the options that its commands share."""

import importlib.util
import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from cpu_tbe.cli.app import app

bench = typer.Typer(help="Measure speed and memory, beside the peers where they are installed.", no_args_is_help=True)
app.add_typer(bench, name="bench")


class Isa(StrEnum):
    NATIVE = "native"
    AVX512 = "avx512"
    AVX2 = "avx2"
    GENERIC = "generic"


def _use_isa(isa: Isa) -> Isa:
    """Numba and FBGEMM read these settings when they are imported, which is later."""
    if isa is Isa.GENERIC:
        os.environ.update(NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
    elif isa is not Isa.NATIVE:
        import llvmlite.binding as llvm

        features = llvm.get_host_cpu_features()
        if not features.get("avx512f" if isa is Isa.AVX512 else "avx2"):
            raise typer.BadParameter(f"this CPU has no {isa.value}")
        if isa is Isa.AVX2:
            features.update({name: False for name in features if name.startswith(("avx512", "avx10", "amx"))})
        os.environ.update(NUMBA_CPU_FEATURES=features.flatten(), FBGEMM_ENABLE_INSTRUCTIONS=isa.name)
    return isa


def _can_plot(path: Path | None) -> Path | None:
    if path and not importlib.util.find_spec("matplotlib"):
        raise typer.BadParameter("plots need matplotlib, which the `plot` extra installs")
    return path


Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Plot = Annotated[Path | None, typer.Option(callback=_can_plot, help="Also draw a .png or .svg.")]
IsaOption = Annotated[Isa, typer.Option(callback=_use_isa, help="Instruction set, for the peer too unless generic.")]
Threads = Annotated[int, typer.Option(min=1, help="Threads for our side.")]
Seconds = Annotated[float, typer.Option(min=0.001, help="Timed work for each contender in each case.")]
Peer = Annotated[bool, typer.Option(help="Also run the peer, if it is installed.")]
Seed = Annotated[int, typer.Option(min=0, help="Of the synthetic tables, ids and drawn shapes.")]
