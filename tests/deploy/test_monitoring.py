"""The chart's rules and autoscaler, fed by a real Prometheus that scrapes the real server."""

import contextlib

import grpc
import pytest
import torch
import yaml
from cluster import MONITORING
from commands import CHART, ROOT, eventually, run
from harness import Server, Stub, run_cli
from metrics_adapter import metrics_adapter
from pod import Pod
from prometheus import (
    DASHBOARD,
    active_alerts,
    alerts_by_shard,
    as_grafana_sends,
    prometheus,
    query,
)

ON = {"enabled": True}


def prometheus_for(release, pods, folder):
    """Configured from the release's ServiceMonitors and PrometheusRule, as the operator would."""
    targets = {}
    for monitor in release.list("servicemonitors", MONITORING):
        (endpoint,) = monitor["spec"]["endpoints"]
        service = release.only("services", labels=monitor["spec"]["selector"]["matchLabels"])
        ports = {port["name"]: port["targetPort"] for port in service["spec"]["ports"]}
        labels = {step["targetLabel"]: step["replacement"] for step in endpoint["relabelings"]}
        for pod in pods:
            if service["spec"]["selector"].items() <= pod.labels.items():
                own = {"namespace": release.namespace, "pod": pod.name}
                targets[pod.address(ports[endpoint["port"]])] = labels | own
    return prometheus(folder, targets, release.only("prometheusrules", MONITORING)["spec"])


def ready_replicas():
    """What the dashboard shows for each shard."""
    (panel,) = (panel for panel in DASHBOARD["panels"] if panel["title"] == "Ready replicas")
    series = query(as_grafana_sends(panel["targets"][0]["expr"]))
    return {labels.get("shard"): value for labels, value in series}


def test_alerts_fire_when_they_should():
    assert "SUCCESS" in run("promtool", "test", "rules", ROOT / "tests/deploy/alerts_test.yaml")


def test_a_loaded_release_alerts_and_scales_up(release, from_volume, tmp_path):
    values, claims = from_volume
    values |= {
        "auth": {"enabled": False},
        "memory": {"queueMiB": 1},
        "serviceMonitor": ON | {"interval": "1s"},
        "prometheusRule": ON | {"latencySeconds": 1e-7},
        "autoscaling": ON | {"targetQueueMicroseconds": 1},
    }
    release.apply_on_cpu(**values)
    pod = Pod(release, tmp_path, claims)
    with contextlib.ExitStack() as stack:
        stack.enter_context(prometheus_for(release, [pod], tmp_path))
        stack.enter_context(metrics_adapter(release))
        eventually(lambda: "GlmOffloadDown" in active_alerts())
        stack.enter_context(pod).await_ready()
        idle = eventually(lambda: query("pod:glm_offload_queue_microseconds:mean1m"))
        assert [value for _, value in idle] == [0]
        eventually(lambda: not active_alerts())
        assert len(release.list("pods")) == 1

        stub = Stub(pod.target)

        def overloaded():
            stub.forward(0, torch.ones(1, 64))
            with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
                stub.forward(0, torch.ones(8192, 64))
            return active_alerts() == {"GlmOffloadShedding", "GlmOffloadSlow"}

        eventually(overloaded)
        eventually(lambda: len(release.list("pods")) == 2)
        release.apply_on_cpu(**values)
        assert release.only("deployments", "apps/v1")["spec"]["replicas"] == 2


def test_each_shard_without_a_ready_replica_is_an_outage(release, from_volume, model, tmp_path):
    values, claims = from_volume
    shards = ["0", "1", {"layers": "2", "replicas": 0}]
    release.apply_on_cpu(**values, shards=shards, serviceMonitor=ON, prometheusRule=ON)
    first, second = pods = [
        Pod(release, tmp_path / shard, claims, {"glm-offload/shard": shard}, f"127.0.1.{shard}")
        for shard in "01"
    ]
    with prometheus_for(release, pods, tmp_path), first:
        down = {("GlmOffloadDown", "1"), ("GlmOffloadReplicaDown", "1"), ("GlmOffloadDown", "2")}
        eventually(lambda: alerts_by_shard() == down)
        eventually(lambda: ready_replicas() == {"0": 1, "1": 0, "2": 0})
        with second:
            eventually(lambda: ready_replicas() == {"0": 1, "1": 1, "2": 0})
            eventually(lambda: alerts_by_shard() == {("GlmOffloadDown", "2")})
            served = [labels for labels, _ in query("glm_offload_model_info")]
            assert len({labels["fingerprint"] for labels in served}) == 2
            assert all(labels["layers"] == labels["shard"] for labels in served)
            env = {"GLM_OFFLOAD_TOKEN": release.token()}
            for pod in pods:
                assert run_cli("verify", model, f"--target={pod.target}", env=env).returncode == 0

            def refused():
                assert "UNAUTHENTICATED" in run_cli("info", f"--target={first.target}").stderr
                expecting = run_cli("info", f"--target={second.target}", "--fingerprint=0", env=env)
                assert "FAILED_PRECONDITION" in expecting.stderr
                alerts = query('ALERTS{alertname="GlmOffloadRefusedCallers"}')
                codes = {labels["shard"]: labels["code"] for labels, _ in alerts}
                return codes == {"0": "UNAUTHENTICATED", "1": "FAILED_PRECONDITION"}

            eventually(refused)


def test_a_prometheus_that_was_not_told_of_shards_notices_a_lost_one(model, tmp_path):
    rules = yaml.safe_load((CHART / "monitoring/alerts.yaml").read_text())
    for group in rules["groups"]:
        group.pop("interval", None)
    first, second = addresses = "127.0.1.0:9464", "127.0.1.1:9464"
    with (
        prometheus(tmp_path, dict.fromkeys(addresses, {"job": "glm-offload"}), rules),
        Server(model, "--layers=0", f"--http_listen={first}"),
    ):
        with Server(model, "--layers=1", f"--http_listen={second}"):
            eventually(lambda: ready_replicas() == {"0": 1, "1": 1})
            eventually(lambda: not active_alerts())
        lost = {("GlmOffloadShardDown", "1"), ("GlmOffloadReplicaDown", None)}
        eventually(lambda: alerts_by_shard() == lost)
        eventually(lambda: ready_replicas() == {"0": 1, "1": 0})
