import subprocess
import sys

import jsonschema
import pytest

from tests.server import models
from tests.serving import serving


@pytest.fixture(scope="module")
def scratch(roots, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scratch")
    models.imported().save(folder / "imported")
    models.ranker().save(folder / "pair/1")  # the one model that gets a second snapshot
    with serving(*roots.values(), folder / "imported", folder / "pair", "--state-dir", folder / "state") as server:
        server.folder = folder
        yield server
    assert "Traceback" not in server.log()


def add_second_snapshot(server):
    if not (server.folder / "pair/2").exists():
        models.ranker().save(server.folder / "pair/2")


def test_every_example_works_and_matches_its_schemas(scratch):
    spec, tried = scratch.http.get("/openapi.json").json(), 0

    def validate(value, content):
        jsonschema.validate(value, content["application/json"]["schema"] | {"components": spec["components"]})

    for path, operations in spec["paths"].items():
        ((method, operation),) = operations.items()
        content = operation.get("requestBody", {}).get("content")
        names = operation["parameters"][0]["examples"] if "{name}" in path else ["ctr"]
        if path.endswith((":load_canary", ":promote")):
            add_second_snapshot(scratch)
            names = ["pair"]
        for name in names:
            version = scratch.http.get(f"/v1/models/{name}").json()["snapshot"]
            body = content["application/json"]["examples"][name]["value"] if content else None
            response = scratch.http.request(method, path.format(name=name, version=version, label="stable"), json=body)
            assert response.is_success == ("unload" not in path), (path, response.text)
            if content:
                validate(body, content)
            if path != "/metrics":
                validate(
                    response.json(), operation["responses"]["200" if response.is_success else "default"]["content"]
                )
            tried += 1
    assert tried > 40
    assert "openapi.json" in scratch.http.get("/docs").text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "label", "paths"),
    [
        ("ctr", "stable", "."),
        ("imported", "stable", "(predict|lookup|infer|metadata)$"),
        ("pair", "canary", "/labels/"),
        ("pair", "canary", "(canary|promote)$"),
    ],
)
def test_schemathesis_finds_no_failure(scratch, tmp_path, name, label, paths):
    if label == "canary":
        add_second_snapshot(scratch)
        for verb, snapshot in (("refresh", 1), ("load_canary", 2)):
            scratch.http.post(f"/v1/models/pair:{verb}", json={"snapshot": snapshot}).raise_for_status()
    (tmp_path / "schemathesis.toml").write_text(
        f'[parameters]\n"path.name" = "{name}"\n"path.version" = "1"\n"path.label" = "{label}"\n'
    )
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{scratch.url}/openapi.json", "--checks", checks]
    command += ["--seed", "1", "--max-examples", "15", "--phases", "examples,coverage,fuzzing"]
    command += ["--suppress-health-check", "all", "--request-timeout", "60", "--include-path-regex", paths]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0 and "passed" in result.stdout, result.stdout + result.stderr
