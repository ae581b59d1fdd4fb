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
    with serving(*roots.values(), folder / "imported", "--state-dir", folder / "state") as server:
        yield server
    assert "Traceback" not in server.log()


def test_every_example_works_and_matches_its_schemas(scratch):
    spec, tried = scratch.http.get("/openapi.json").json(), 0

    def validate(value, content):
        jsonschema.validate(value, content["application/json"]["schema"] | {"components": spec["components"]})

    for path, operations in spec["paths"].items():
        ((method, operation),) = operations.items()
        content = operation.get("requestBody", {}).get("content")
        for name in operation["parameters"][0]["examples"] if "{name}" in path else ["ctr"]:
            body = content["application/json"]["examples"][name]["value"] if content else None
            response = scratch.http.request(method, path.format(name=name, version=1, label="stable"), json=body)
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
@pytest.mark.parametrize(("name", "paths"), [("ctr", "."), ("imported", "(predict|lookup|infer|metadata)$")])
def test_schemathesis_finds_no_failure(scratch, tmp_path, name, paths):
    (tmp_path / "schemathesis.toml").write_text(
        f'[parameters]\n"path.name" = "{name}"\n"path.version" = "1"\n"path.label" = "stable"\n'
    )
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{scratch.url}/openapi.json", "--checks", checks]
    command += ["--seed", "1", "--max-examples", "15", "--phases", "examples,coverage,fuzzing"]
    command += ["--suppress-health-check", "all", "--request-timeout", "60", "--include-path-regex", paths]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0 and "passed" in result.stdout, result.stdout + result.stderr
