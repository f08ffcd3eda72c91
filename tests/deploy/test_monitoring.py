"""The chart's rules and autoscaler, fed by a real Prometheus that scrapes the real server."""

import contextlib
import json

import grpc
import pytest
import torch
from cluster import MONITORING
from commands import ROOT, daemon, eventually, run
from harness import Stub
from metrics_adapter import metrics_adapter
from pod import Pod
from prometheus import active_alerts, query

ON = {"enabled": True}


def prometheus_for(release, pod, folder):
    """Configured from the release's ServiceMonitor and PrometheusRule, as the operator would."""
    monitor = release.only("servicemonitors", MONITORING)["spec"]
    (endpoint,) = monitor["endpoints"]
    service = release.only("services", labels=monitor["selector"]["matchLabels"])["spec"]
    (port,) = (port["targetPort"] for port in service["ports"] if port["name"] == endpoint["port"])
    labels = {"namespace": release.namespace, "pod": pod.name}
    labels |= {step["targetLabel"]: step["replacement"] for step in endpoint["relabelings"]}
    target = {"targets": [pod.address(port)], "labels": labels}
    config = {
        "global": dict.fromkeys(["scrape_interval", "evaluation_interval"], endpoint["interval"]),
        "rule_files": ["rules.yaml"],
        "scrape_configs": [{"job_name": "serviceMonitor", "static_configs": [target]}],
    }
    (folder / "rules.yaml").write_text(
        json.dumps(release.only("prometheusrules", MONITORING)["spec"])
    )
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    return daemon(
        "prometheus",
        f"--config.file={folder / 'prometheus.yaml'}",
        f"--storage.tsdb.path={folder / 'data'}",
    )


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
        stack.enter_context(prometheus_for(release, pod, tmp_path))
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
