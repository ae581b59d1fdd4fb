"""`convert --verify`, and `report` with its page."""

import html
import json
import re
import shutil
import subprocess

import numpy as np
import pytest

import cpu_tbe
from tests.quant.commands import (
    CONFIG,
    TABLES,
    converted,
    dlrm_rows,
    dlrm_scores,
    dlrm_state,
    inputs_of,
    normal,
    refusal,
    refused,
    run,
    saved,
    write_csv,
)

STATE, ROWS = dlrm_state(), dlrm_rows()
SCORES = dlrm_scores(STATE, ROWS)
HOSTILE = '<img src=x onerror="alert(1)">&'
# Run inside a copy of the page, to report what the browser made of it.
PROBE = """<script>
const inside = (a, b) =>
  a.left >= b.left - 1 && a.right <= b.right + 1 && a.top >= b.top - 2 && a.bottom <= b.bottom + 2;
const box = element => element.getBoundingClientRect(), all = selector => [...document.querySelectorAll(selector)];
document.title = JSON.stringify({
  plots: all("svg").filter(svg => box(svg).width > 200 && box(svg).height > 20).length,
  clipped: all("text, rect, polyline, polygon").filter(mark => !inside(box(mark), box(mark.closest("svg")))).length,
  sideways: document.documentElement.scrollWidth > innerWidth,
  foreign: all("img, link, iframe, [src], [href]").length,
  cells: all("td").map(cell => cell.textContent),
});
</script>"""


@pytest.fixture
def files(tmp_path):
    return saved(tmp_path, STATE), write_csv(tmp_path / "rows.csv", ROWS)


def test_verify_takes_scores_in_several_forms(files, tmp_path):
    checkpoint, rows = files
    np.save(tmp_path / "scores.npy", SCORES[:, None])
    np.savetxt(tmp_path / "scores.txt", SCORES)
    write_csv(tmp_path / "scores.csv", {"id": range(300), "score": SCORES, "other": SCORES + 1})
    flags = ["--format", "fp32", "--tolerance", "1e-6", "--verify", rows, "--expect"]
    for name in ("scores.npy", "scores.txt", "scores.csv"):
        assert converted(checkpoint, *flags, tmp_path / name, config=CONFIG).revision == 0
    error = refused(checkpoint, *flags, tmp_path / "scores.csv", "--expect-column", "other", config=CONFIG)
    assert "300 of 300 scores differ" in error


def test_verify_fails_and_writes_no_model(files, tmp_path):
    checkpoint, rows = files

    def failure(scores, *flags, config=CONFIG):
        expected = write_csv(tmp_path / "scores.csv", {"score": scores})
        return refused(checkpoint, "--verify", rows, "--expect", expected, *flags, config=config)

    one_off = SCORES + (np.arange(300) == 41) * 0.002
    assert re.search("1 of 300 scores differ.*row 41", failure(one_off, "--format", "fp32"))
    assert "scores differ" in failure(SCORES, "--format", "int2")
    user, item = CONFIG.splitlines()[-2:]
    assert "order of [features]" in failure(SCORES, config=CONFIG.replace(f"{user}\n{item}", f"{item}\n{user}"))
    assert "logits" in failure(np.log(SCORES / (1 - SCORES)))
    assert "300 rows, but --expect has 299" in failure(SCORES[1:])
    assert "line 3" in failure([0.5, "nan", *SCORES[2:]])
    assert "no head" in failure(SCORES, config=CONFIG + '[head]\nkind = "none"')
    assert "has no column 'score'" in refused(checkpoint, "--verify", rows, "--expect", rows, config=CONFIG)
    assert "needs --expect" in refused(checkpoint, "--verify", rows)


def test_report_figures(files, tmp_path):
    checkpoint, rows = files
    (tmp_path / "model.toml").write_text(CONFIG)
    for format in ("int4", "fp32"):
        run("convert", checkpoint, tmp_path / format, "--format", format, "--config", tmp_path / "model.toml")
    model, clicked = cpu_tbe.Model.load(tmp_path / "int4"), ROWS["label"] == 1
    scores = model.predict(inputs_of(ROWS))
    errors = model.tbe.tables["items"].to_float() - STATE[f"{TABLES}.items.weight"]
    for original in (checkpoint, tmp_path / "fp32"):
        facts = json.loads(run("report", tmp_path / "int4", original, rows, "--json"))
        assert facts["drift"]["max"] == pytest.approx(np.abs(scores - SCORES).max(), abs=1e-6)
        assert facts["drift"]["mean"] == pytest.approx(np.abs(scores - SCORES).mean(), abs=1e-6)
        assert facts["tables"]["items"]["quantization"]["rms_error"] == pytest.approx(np.sqrt((errors**2).mean()))
        for name, values in (("original", SCORES), ("model", scores)):
            wins = np.sign(values[clicked, None] - values[~clicked]).mean() / 2 + 0.5
            assert facts["auc"][name] == pytest.approx(wins, abs=1e-4)
            assert facts["log_loss"][name] == pytest.approx(
                -np.log(np.where(clicked, values, 1 - values)).mean(), abs=1e-5
            )
    assert "the first 7 rows" in run("report", tmp_path / "int4", checkpoint, rows, "--rows", 7)
    assert "clicked" in refusal("report", tmp_path / "int4", checkpoint, rows, "--label", "clicked")
    rated = write_csv(tmp_path / "rated.csv", ROWS | {"label": ROWS["label"] * 4 + 1})
    assert "need 0/1 labels" in run("report", tmp_path / "int4", checkpoint, rated)
    assert "'5' is not a label" in refusal("report", tmp_path / "int4", checkpoint, rated, "--label", "label")
    other = saved(tmp_path, STATE | {f"{TABLES}.items.weight": normal(9, 16)}, "other.safetensors")
    assert "not the float original of table 'items'" in refusal("report", tmp_path / "int4", other, rows)


def test_report_on_the_trained_dlrm(data, dlrm):
    facts = json.loads(
        run("report", dlrm["int8"], data / "dlrm/model.safetensors", data / "dlrm/holdout.tsv", "--json")
    )
    assert facts["auc"] == pytest.approx({"original": 0.709255, "model": 0.709270}, abs=2e-6)
    assert facts["log_loss"] == pytest.approx({"original": 0.498069, "model": 0.498031}, abs=1e-6)


def test_report_without_a_head_labels_or_any_drift(tmp_path):
    checkpoint, rows = saved(tmp_path, {"t": np.zeros((3, 2), np.float32)}), write_csv(tmp_path / "r.csv", {"t": [1]})
    run("convert", checkpoint, tmp_path / "1")
    assert "embedding drift" in run("report", tmp_path / "1", checkpoint, rows, "--html", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert page.count("<svg") == 4 and not re.search(r"\b(nan|inf)\b", page)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
@pytest.mark.parametrize("width", [500, 1200])
def test_the_page_in_a_browser(files, tmp_path, width):
    checkpoint, rows = files
    config = CONFIG.replace('"users"', f"'{HOSTILE}'") + f"[tables.'{HOSTILE}']\ntensor = 'users'"
    (tmp_path / "model.toml").write_text(config)
    run("convert", checkpoint, tmp_path / "<img>", "--config", tmp_path / "model.toml")
    run("report", tmp_path / "<img>", checkpoint, rows, "--html", path := tmp_path / "report.html")
    page = path.read_text(encoding="utf-8")
    assert not re.search(r"<script|https?:|url\(", page)
    path.write_text(re.sub("<meta http-equiv.*", "", page) + PROBE, encoding="utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", f"--window-size={width},900"]
    dom = subprocess.run(["chromium", *flags, path.as_uri()], capture_output=True, text=True, check=True).stdout
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))
    assert {HOSTILE, "AUC"} <= set(seen.pop("cells"))
    assert seen == {"plots": 6, "clipped": 0, "sideways": False, "foreign": 0}
