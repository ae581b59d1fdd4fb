"""Fixtures for all tests. Those that need the shared data skip where it is absent."""

import csv
import os
import tomllib
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from safetensors.numpy import load_file

import cpu_tbe
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads import Head
from cpu_tbe.snapshot.config import InputConfig

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before anything loads onnxruntime

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# What a complete machine may still lack.
EXPECTED_SKIPS = ("this CPU has no ", "needs an x86-64 CPU", "the sample data is absent")


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail if a test skips for an unexpected reason")


def pytest_sessionfinish(session):
    terminal = session.config.pluginmanager.get_plugin("terminalreporter")
    if not session.config.getoption("--strict-skips") or hasattr(session.config, "workerinput"):
        return
    for report in terminal.stats.get("skipped", ()):
        if not (reason := report.longrepr[2].removeprefix("Skipped: ")).startswith(EXPECTED_SKIPS):
            terminal.write_line(f"\nUNEXPECTED SKIP {report.nodeid}: {reason}", red=True)
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session")
def data():
    folder = Path(os.environ.get("CPU_TBE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the sample data is absent; CPU_TBE_TEST_DATA names its folder")
    return folder


@pytest.fixture(scope="session")
def holdout(data):
    """The DLRM's 2,000 held-out rows, as {column: [text]}, label included."""
    names = tomllib.loads((data / "dlrm/model.toml").read_text())["columns"]
    rows = [line.split("\t") for line in (data / "dlrm/holdout.tsv").read_text().splitlines()]
    return {name: list(values) for name, values in zip(names, zip(*rows, strict=True), strict=True)}


@pytest.fixture(scope="session")
def expected(data):
    """PyTorch's scores for those rows, as {"fp32": [...], "int8": [...]}."""
    with (data / "dlrm/expected.csv").open() as file:
        rows = list(csv.DictReader(file))
    return {format: np.array([float(row[f"prob_{format}"]) for row in rows]) for format in ("fp32", "int8")}


@pytest.fixture(scope="session")
def dlrm(data, tmp_path_factory):
    """Snapshot folders of the DLRM, as {"fp32": path, "int8": path}. Copy one before changing it."""
    state, root = load_file(data / "dlrm/model.safetensors"), tmp_path_factory.mktemp("dlrm")
    inputs = msgspec.toml.decode((data / "dlrm/model.toml").read_bytes(), type=InputConfig)
    layers = {f"bottom.{n}": f"dense_arch.model._mlp.{n}._linear" for n in (0, 1)}
    layers |= {f"top.{n}": f"over_arch.model.0._mlp.{n}._linear" for n in (0, 1)} | {"top.2": "over_arch.model.1"}
    head = {f"{ours}.{part}": state[f"{key}.{part}"] for ours, key in layers.items() for part in ("weight", "bias")}
    for format in ("fp32", "int8"):
        tables = [cpu_tbe.Table.from_float(k.split(".")[-2], w, format) for k, w in state.items() if "t_cat" in k]
        cpu_tbe.Model(tables, Definition(inputs, head=Head("dlrm", head))).save(root / format)
    return {format: root / format for format in ("fp32", "int8")}
