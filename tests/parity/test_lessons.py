"""The README and the first lesson, followed as a reader would. Each command must print what its page shows."""

import contextlib
import io
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from tests.quant.commands import _call
from tests.serving import serving

ROOT = Path(__file__).parents[2]
STEP = re.compile(r"[Ss]ave\sthis\sas\s`([^`]+)`:\n\n```\w+\n(.*?)```|```console\n(.*?)```", re.DOTALL)
FRACTION = r"-?\d+\.\d+(?:e-?\d+)?"


class Terminal:
    """Only the server gets a process of its own, on a free port, since importing torch takes seconds."""

    def __init__(self, monkeypatch):
        self.monkeypatch, self.running, self.server = monkeypatch, contextlib.ExitStack(), None

    def run(self, command):
        match shlex.split(command):
            case ["cpu-tbe", "serve", *arguments]:
                self.running.close()
                self.server = self.running.enter_context(serving(*arguments))
                return ""
            case ["cpu-tbe", *arguments]:
                status, out, err = _call(arguments)
                assert not status, err
                return out + err
            case ["curl", url, "-d", body]:
                content = Path(body[1:]).read_text() if body.startswith("@") else body
                return self.server.http.post(url.removeprefix("localhost:8000"), content=content).text
            case ["python", *arguments]:
                self.monkeypatch.setattr(sys, "argv", arguments)
                with contextlib.redirect_stdout(out := io.StringIO()), contextlib.redirect_stderr(out):
                    runpy.run_path(arguments[0], run_name="__main__")
                return out.getvalue()
            case ["cat", name]:
                return Path(name).read_text()
        raise AssertionError(f"this test cannot run {command}")


def assert_shown(printed, shown):
    """`...` stands for any text. Fractions may differ a little, as training does from one CPU to another."""
    printed = re.sub(r"(?m)^Compiling.*\n", "", printed).strip()
    pieces = re.split(rf"(\.\.\.|{FRACTION})", shown.strip())
    between = [".*" if piece == "..." else f"({FRACTION})" for piece in pieces[1::2]]
    pattern = "".join(re.escape(text) + after for text, after in zip(pieces[::2], [*between, ""], strict=True))
    found = re.fullmatch(pattern, printed, re.DOTALL)
    assert found, f"the page shows:\n{shown}\nbut it printed:\n{printed}"
    expected = [float(piece) for piece in pieces[1::2] if piece != "..."]
    assert [float(number) for number in found.groups()] == pytest.approx(expected, rel=0.02, abs=0.02), printed


@pytest.mark.parametrize("page", ["README.md", "docs/getting-started.md"])
def test_a_page_can_be_followed(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    terminal = Terminal(monkeypatch)
    with terminal.running:
        for name, contents, session in STEP.findall((ROOT / page).read_text()):
            if name:
                Path(name).write_text(contents)
            for step in re.split(r"(?m)^\$ ", session)[1:]:
                command, _, shown = step.partition("\n")
                assert_shown(terminal.run(command), shown)
    assert terminal.server
