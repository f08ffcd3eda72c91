"""Compose resolves the files; its server and Prometheus then run with what it resolved."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import yaml
from commands import ROOT, Failed, eventually, fetch, run
from container import ADDRESS, Container, empty_volume, host_image, server_image
from harness import run_cli
from prometheus import DASHBOARD, active_alerts, api, as_grafana_sends, query

SETTINGS = {"GLM_OFFLOAD_MODEL": "owner/small", "GLM_OFFLOAD_TOKEN": "a-token"}


def resolve(*overrides, env=SETTINGS):
    files = [f"--file={ROOT / file}" for file in ("compose.yaml", *overrides)]
    command = "docker-compose", *files, "--env-file=/dev/null", "config", "--format=json"
    return json.loads(run(*command, env=env | {"PATH": os.environ["PATH"]}))


def services(*overrides, env=SETTINGS):
    return resolve(*overrides, env=env)["services"]


def binds(service):
    return {v["target"]: Path(v["source"]) for v in service["volumes"] if v["type"] == "bind"}


def container(service, image, folder, env=None):
    volumes = [volume for volume in service["volumes"] if volume["type"] == "volume"]
    return Container(
        image,
        service["command"],
        service.get("environment", {}) | (env or {}),
        binds(service),
        {volume["target"]: empty_volume(folder / volume["source"]) for volume in volumes},
    )


@pytest.mark.parametrize("missing", SETTINGS)
def test_a_missing_setting_is_named(missing):
    with pytest.raises(Failed, match=missing):
        services(env=SETTINGS | {missing: ""})


def test_only_the_default_asks_for_a_gpu():
    gpu, cpu = services()["server"], services("deploy/compose/cpu.yaml")["server"]
    assert (gpu["build"]["target"], cpu["build"]["target"]) == ("gpu", "cpu")
    assert gpu["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert not cpu.get("deploy")


def test_ports_are_published_on_loopback_only():
    hosts = {port["host_ip"] for service in services().values() for port in service["ports"]}
    assert hosts == {"127.0.0.1"}


def test_the_server_can_be_reached_over_ipv6(hub, model, tmp_path):
    env = SETTINGS | {"GLM_OFFLOAD_PUBLISH": "[::]:50051", "HF_TOKEN": hub.required_token}
    project = resolve("deploy/compose/cpu.yaml", "deploy/compose/ipv6.yaml", env=env)
    assert project["networks"]["default"]["enable_ipv6"]
    service = project["services"]["server"]
    assert [port["host_ip"] for port in service["ports"]] == ["::"]
    server = container(service, server_image(service["image"]), tmp_path, {"HF_ENDPOINT": hub.url})
    with server:
        eventually(lambda: fetch("http://[::1]:9464/readyz")[0] == 200)
        assert server.run("glm-offload", "health").returncode == 0
        assert run_cli("verify", model, "--target=[::1]:50051", env=SETTINGS).returncode == 0


def test_grafana_is_given_the_dashboard_and_prometheus():
    grafana, prometheus = services()["grafana"], services()["prometheus"]
    mounts = binds(grafana)
    provisioning = "/etc/grafana/provisioning"
    dashboards = yaml.safe_load(mounts[f"{provisioning}/dashboards/glm-offload.yaml"].read_text())
    home = Path(grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert dashboards["providers"][0]["options"]["path"] == str(home.parent)
    assert json.loads((mounts[str(home.parent)] / home.name).read_text()) == DASHBOARD
    sources = yaml.safe_load(mounts[f"{provisioning}/datasources/prometheus.yaml"].read_text())
    port = prometheus["ports"][0]["target"]
    assert sources["datasources"][0]["url"] == f"http://prometheus:{port}"


def test_every_dashboard_query_has_data_under_load(hub, tmp_path):
    stack = services("deploy/compose/cpu.yaml", env=SETTINGS | {"HF_TOKEN": hub.required_token})
    (tmp_path / "hosts").write_text(f"{ADDRESS} server\n")
    files = {"/etc/hosts": tmp_path / "hosts", "/opt/prometheus": shutil.which("prometheus")}
    image = server_image(stack["server"]["image"])
    target = f"--target={ADDRESS}:{stack['server']['ports'][0]['target']}"
    waiting = {
        as_grafana_sends(source["expr"]): source["legendFormat"]
        for panel in DASHBOARD["panels"]
        for source in panel["targets"]
    }

    def load_and_query():
        assert run_cli("bench", target, "--duration=100ms", env=SETTINGS).returncode == 0
        assert "UNAUTHENTICATED" in run_cli("info", target).stderr
        assert "INVALID_ARGUMENT" in run_cli("bench", target, "--layer=9", env=SETTINGS).stderr
        for expression, legend in list(waiting.items()):
            # An idle queue holds nothing; every other panel must show the load.
            for labels, value in query(expression):
                if value > 0 or "queue_bytes" in expression:
                    assert set(re.findall(r"{{(\w+)}}", legend)) <= set(labels)
                    waiting.pop(expression, None)
        print("Without data:", list(waiting))
        return not waiting

    with (
        container(stack["prometheus"], host_image(["/opt/prometheus"], files=files), tmp_path),
        container(stack["server"], image, tmp_path, {"HF_ENDPOINT": hub.url}) as server,
    ):
        eventually(lambda: server.run("glm-offload", "health").returncode == 0)
        eventually(load_and_query)
        assert any((tmp_path / "cache").rglob("layer-0.safetensors"))
        for variable in DASHBOARD["templating"]["list"]:
            # Only Kubernetes gives series a namespace.
            if variable["name"] in ("job", "instance"):
                selector, label = re.match(
                    r"label_values\((.*), (\w+)\)", variable["query"]
                ).groups()
                assert api(f"label/{label}/values", **{"match[]": as_grafana_sends(selector)})
        assert api("rules")["groups"][0]["rules"]
        eventually(lambda: active_alerts() == {"GlmOffloadRefusedCallers"})
        run("promtool", "check", "metrics", input=fetch(f"http://{ADDRESS}:9464/metrics")[1])
