"""The Kubernetes example's parts refer to one another."""

from pathlib import Path

import yaml


def test_the_stateful_set_has_a_headless_service_that_selects_its_pods():
    text = (Path(__file__).parents[2] / "examples/kubernetes/cpu-tbe.yaml").read_text()
    specs = {(part["kind"], part["metadata"]["name"]): part["spec"] for part in yaml.safe_load_all(text)}
    pods = specs["StatefulSet", "ctr"]
    headless, balanced = specs["Service", pods["serviceName"]], specs["Service", "ctr"]
    assert headless["clusterIP"] == "None" and "clusterIP" not in balanced
    ports = {port["name"] for port in pods["template"]["spec"]["containers"][0]["ports"]}
    for service in (headless, balanced):
        assert service["selector"].items() <= pods["template"]["metadata"]["labels"].items()
        assert {port["targetPort"] for port in service["ports"]} <= ports
