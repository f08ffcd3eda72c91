"""What the API server makes of the chart."""

import json
import re

import pytest
import yaml
from commands import CHART, ROOT, Failed, eventually

MODEL = "zai-org/GLM-4.5"


def container(release):
    return release.only("pods")["spec"]["containers"][0]


def test_lints_with_either_values_file(cluster):
    for values in "values.yaml", "values-cpu.yaml":
        cluster.helm("lint", "--strict", CHART, "-f", CHART / values, "--set", f"model={MODEL}")


def test_every_file_names_the_projects_version():
    version = re.search(r"project\(\S+ VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    for file in "Dockerfile", "compose.yaml", "deploy/compose/cpu.yaml", "docs/deploy.md":
        assert set(re.findall(r"glm-offload:(\d[.\d]*)", (ROOT / file).read_text())) == {version}


def test_a_model_is_enough_for_a_restricted_gpu_pod(release):
    release.apply("--set", f"model={MODEL}")
    server = container(release)
    assert {f"--model={MODEL}", "--device=cuda"} <= set(server["args"])
    limits = {"memory": "5Gi", "nvidia.com/gpu": "1"}
    assert server["resources"] == {"limits": limits, "requests": limits | {"cpu": "4"}}
    assert server["securityContext"]["readOnlyRootFilesystem"]
    budget = "poddisruptionbudgets", "policy/v1"
    eventually(lambda: release.only(*budget)["status"]["expectedPods"] == 1)

    services = {s["metadata"]["name"]: s["spec"] for s in release.list("services")}
    assert services["glm-offload-headless"]["clusterIP"] == "None"
    assert [port["name"] for port in services["glm-offload"]["ports"]] == ["grpc"]
    for service in services.values():
        assert release.list("pods", labels=service["selector"])
        ports = {port["name"] for port in server["ports"]}
        assert {port["targetPort"] for port in service["ports"]} <= ports


def test_the_namespace_would_refuse_a_laxer_pod(release):
    release.apply(model=MODEL, podSecurityContext={"runAsNonRoot": False})
    (refusal,) = eventually(
        lambda: release.only("replicasets", "apps/v1")["status"].get("conditions")
    )
    assert 'violates PodSecurity "restricted' in refusal["message"]


CACHE = {"persistentVolumeClaim": {"claimName": "cache"}}
# Each kind of source, and whether it has a readOnly field.
MODEL_VOLUMES = {
    "persistentVolumeClaim": ({"claimName": "models", "readOnly": False}, True),
    "csi": ({"driver": "example.com"}, True),
    "nfs": ({"server": "files", "path": "/models"}, True),
    "iscsi": ({"targetPortal": "files:3260", "iqn": "iqn.2020-01.com.example:a", "lun": 0}, True),
    "hostPath": ({"path": "/models"}, False),
    "configMap": ({"name": "models"}, False),
}


def deployed_pod(release):
    return release.only("deployments", "apps/v1")["spec"]["template"]["spec"]


@pytest.mark.parametrize("kind", MODEL_VOLUMES)
def test_the_kubelet_is_not_asked_to_change_the_model_volume(release, kind):
    fields, has_read_only = MODEL_VOLUMES[kind]
    release.apply(model="/models/a", weights={"volume": {kind: fields}})
    context = deployed_pod(release)["securityContext"]
    assert "fsGroup" not in context and context["supplementalGroups"] == [65532]

    release.apply(model="/models/a", weights={"volume": {kind: fields}, "cacheVolume": CACHE})
    pod = deployed_pod(release)
    volumes = {volume.pop("name"): volume for volume in pod["volumes"]}
    assert pod["securityContext"]["fsGroup"] == 65532 and volumes["cache"] == CACHE
    assert volumes["models"][kind].get("readOnly", False) == has_read_only


@pytest.mark.parametrize(
    ("volume", "message"),
    [(CACHE, "is also the cache"), ({"vsphereVolume": {"volumePath": "a"}}, "made read-only")],
)
def test_a_model_volume_that_cannot_be_protected_is_refused(release, volume, message):
    values = {"model": "/models/a", "weights": {"volume": volume, "cacheVolume": CACHE}}
    with pytest.raises(Failed, match=message):
        release.apply(**values)
    release.apply(**values, podSecurityContext={"fsGroup": None, "supplementalGroups": [7]})
    context = deployed_pod(release)["securityContext"]
    assert "fsGroup" not in context and context["supplementalGroups"] == [7]


def test_memory_and_grace_follow_their_settings(release):
    release.apply_on_cpu(
        model=MODEL,
        memory={"queueMiB": 1_000_000, "transportMiB": 300, "sharedMiB": 20, "weightsMiB": 1},
        shutdown={"delaySeconds": 7, "drainSeconds": 100},
    )
    server = container(release)
    assert "--max_queue_mib=1000000" in server["args"]
    assert server["resources"]["limits"] == {"cpu": "4", "memory": "1000877Mi"}
    assert release.only("pods")["spec"]["terminationGracePeriodSeconds"] == 117


def test_the_token_is_random_and_outlives_upgrades(release):
    release.apply(model=MODEL)
    token = release.token()
    release.apply(model=MODEL, replicas=2)
    assert release.token() == token
    release.apply(model=MODEL, name="other")
    other = release.secret("other-glm-offload-token")["token"]
    assert len(other) == len(token) == 43 and other != token


def test_tokens_that_were_given_or_edited_outlive_upgrades(release):
    release.apply(model=MODEL, auth={"token": "a first\nb second\n"})
    release.apply(model=MODEL, replicas=2)
    assert release.token() == "a first\nb second\n"
    release.edit_secret("glm-offload-token", {"token": "third\nsecond"})
    release.apply(model=MODEL, replicas=3)
    assert release.token() == "third\nsecond"


def test_optional_settings_reach_the_cluster(release):
    digest = "sha256:" + "0" * 64
    release.apply(
        *[
            "--set",
            "podLabels.shard=0,podAnnotations.scrape=true,prometheusRule.latencySeconds=0.5",
        ],
        name="a." + "b" * 51,
        model=MODEL,
        image={"repository": "registry.example/glm", "digest": digest, "pullSecrets": ["pull"]},
        gpuResource="nvidia.com/mig-1g.10gb",
        resources={"limits": {"memory": "9Gi"}},
        nodeSelector={"pool": "gpu"},
        tolerations=[{"key": "spot", "operator": "Exists"}],
        service={"type": "LoadBalancer", "annotations": {"internal": True}},
        **dict.fromkeys(["serviceMonitor", "prometheusRule", "dashboard"], {"enabled": True}),
    )
    pod = release.only("pods", labels={"shard": "0"})["spec"]
    assert pod["nodeSelector"] == {"pool": "gpu"}
    assert pod["imagePullSecrets"] == [{"name": "pull"}]
    assert {"spot", "nvidia.com/gpu"} <= {toleration["key"] for toleration in pod["tolerations"]}
    server = container(release)
    assert server["image"] == f"registry.example/glm@{digest}"
    assert server["resources"]["limits"] == {"memory": "9Gi", "nvidia.com/mig-1g.10gb": "1"}
    files = release.only("configmaps", labels={"grafana_dashboard": "1"})["data"]
    assert json.loads(files["glm-offload.json"])["panels"]


@pytest.mark.parametrize("callers", [[{"podSelector": {"matchLabels": {"app": "front"}}}], []])
def test_the_network_policy_admits_only_the_named_callers(release, callers):
    release.apply(model=MODEL, networkPolicy={"enabled": True, "callers": callers, "egress": []})
    policy = release.only("networkpolicies", "networking.k8s.io/v1")["spec"]
    release.only("pods", labels=policy["podSelector"]["matchLabels"])
    admitted = {rule["ports"][0]["port"]: rule["from"] for rule in policy["ingress"]}
    assert admitted.pop("grpc", []) == callers
    assert admitted == {"http": [{"namespaceSelector": {}}]}
    assert policy["policyTypes"] == ["Ingress", "Egress"] and "egress" not in policy


@pytest.mark.parametrize(
    ("setting", "argument"),
    [
        ("layers=0", "--layers=0"),
        ("layers={0,2}", "--layers=0,2"),
        ("layers=0-19", "--layers=0-19"),
        ("layers=all", "--layers=all"),
        ("shards={all}", "--layers=all"),
        ("shards={0}", "--layers=0"),
        ("shards[0]={9,2,08}", "--layers=2,8-9"),
        (r"shards[0].layers=5\, 0 - 3\,2,shards[0].weightsGiB=0.5", "--layers=0-3,5"),
        ("revision=2025", "--revision=2025"),
        ("model=/data/a: #b", "--model=/data/a: #b"),
    ],
)
def test_values_keep_their_meaning_as_typed(cluster, setting, argument):
    text = cluster.helm(
        "template", CHART, "--set", f"model={MODEL},{setting}", "-s", "templates/deployment.yaml"
    )
    assert argument in yaml.safe_load(text)["spec"]["template"]["spec"]["containers"][0]["args"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model=", "model is required"),
        ("replicaCount=2", "replicaCount"),
        ("memory.queueMib=2", "queueMib"),
        ("memory.queueMiB=0", "queueMiB"),
        ("memory.requestMiB=513", "at least twice"),
        ("device=auto", "device"),
        ("auth.enabled=null", "enabled"),
        ("serviceMonitor.interval=60s", "interval"),
        ("model=/models/a", "needs weights.volume"),
        ("tls.clientCaSecret=ca", "needs tls.existingSecret"),
        ("auth.enabled=false,auth.existingSecret=mine", "needs auth.enabled"),
        ("auth.token=a,auth.existingSecret=mine", "no auth.existingSecret"),
        ("auth.token=a,auth.enabled=false", "auth.token needs auth.enabled"),
        ("auth.token=a\nb c d", "line 2 of auth.token"),
        ("auth.token=a #comment", "line 1 of auth.token"),
        ("auth.token=# none", "holds no token"),
        ("shards={0-20,20-45}", '"0-20" and "20-45" overlap at layer 20'),
        ("shards={3,all}", '"3" and "all" overlap at layer 3'),
        ("shards={20-0}", 'the layers "20-0"; expected'),
        ("shards={0-}", 'the layers "0-"; expected'),
        ("shards={-1}", 'the layers "-1"; expected'),
        ("shards={1 2}", 'the layers "1 2"; expected'),
        ("shards={dense}", 'the layers "dense"; expected'),
        ("shards[0]=", 'the layers ""; expected'),
        ("shards={0-1024}", "beyond 1023"),
        ("shards=0-20", "shards"),
        ("shards[0].weightsGiB=1", "layers"),
        ("shards[0].layers=0,shards[0].weightsGB=1", "weightsGB"),
        ("shards[0].layers=0,shards[0].weightsGiB=1Gi", "weightsGiB"),
        ("shards={1},layers=0", "either shards or layers"),
        ("shards={1},extraArgs={--layers=0}", "either shards or --layers"),
        ("shards[0].layers=0,shards[0].autoscaling.enabled=true", "need serviceMonitor.enabled"),
        ("shards[0].layers=0,shards[0].replicas=2,autoscaling.enabled=true", "is autoscaled"),
        ("autoscaling.enabled=true", "need serviceMonitor.enabled"),
        ("extraArgs={--max_queue_mib=9000}", "set memory.queueMiB"),
    ],
)
def test_mistakes_are_named(cluster, setting, message):
    with pytest.raises(Failed, match=message):
        cluster.helm("template", CHART, "--set", f"model={MODEL},{setting}")
