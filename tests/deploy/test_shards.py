"""What the API server makes of a release with shards."""

import json
import re

from commands import eventually

MODEL = "zai-org/GLM-4.5-Air"
ON = {"enabled": True}
FIRST, SECOND = "glm-offload-layers-0-20", "glm-offload-layers-21-45"


def deployments(release):
    return {name: item["spec"] for name, item in release.by_name("deployments", "apps/v1").items()}


def resources(deployment):
    return deployment["template"]["spec"]["containers"][0]["resources"]


def layers_of(release, labels):
    """The --layers of each pod that a selector finds."""
    pods = release.list("pods", labels=labels)
    arguments = [argument for pod in pods for argument in pod["spec"]["containers"][0]["args"]]
    return sorted(a.removeprefix("--layers=") for a in arguments if a.startswith("--layers="))


def targeted_services(release, notes):
    """The Services that the notes' list of targets names, in its order."""
    services = release.by_name("services")
    pattern = rf"dns:///(.*)\.{release.namespace}\.svc:50051"
    targets = json.loads(re.search(r"\[.*\]", notes)[0])
    assert f'export GLM_OFFLOAD_TARGET="{" ".join(targets)}"' in notes
    return [services[re.fullmatch(pattern, target)[1]]["spec"] for target in targets]


def test_each_shard_has_its_own_objects_and_they_share_a_token(release):
    notes = release.apply(model=MODEL, shards=["0-20", "21-45"], replicas=2, networkPolicy=ON)
    pods = eventually(lambda: len(found := release.list("pods")) == 4 and found)
    targets = targeted_services(release, notes)
    assert [service["clusterIP"] for service in targets] == ["None", "None"]
    expected = [["0-20"] * 2, ["21-45"] * 2]
    assert [layers_of(release, service["selector"]) for service in targets] == expected

    services = release.by_name("services")
    budgets = release.by_name("poddisruptionbudgets", "policy/v1")
    assert len(services) == 4 and list(budgets) == list(deployments(release)) == [FIRST, SECOND]
    for name, layers in zip(budgets, expected, strict=True):
        assert layers_of(release, services[name]["spec"]["selector"]) == layers
        assert layers_of(release, budgets[name]["spec"]["selector"]["matchLabels"]) == layers

    policy = release.only("networkpolicies", "networking.k8s.io/v1")["spec"]
    assert len(layers_of(release, policy["podSelector"]["matchLabels"])) == 4
    volumes = [volume for pod in pods for volume in pod["spec"]["volumes"]]
    secrets = [volume["secret"]["secretName"] for volume in volumes if "secret" in volume]
    assert secrets == ["glm-offload-token"] * 4


def test_a_shards_settings_are_merged_over_the_releases(release):
    big = {"nodeSelector": {"size": "big"}, "resources": {"limits": {"memory": "9Gi"}}}
    release.apply(
        model=MODEL,
        shards=[
            {"layers": "0-20", "autoscaling": {"maxReplicas": 7}} | big,
            {"layers": "21-45", "autoscaling": {"enabled": False}, "replicas": 0},
            "46",
        ],
        nodeSelector={"pool": "gpu"},
        autoscaling=ON | {"minReplicas": 2},
        serviceMonitor=ON,
    )
    first, second, _ = deployments(release).values()
    assert first["template"]["spec"]["nodeSelector"] == {"pool": "gpu", "size": "big"}
    assert second["template"]["spec"]["nodeSelector"] == {"pool": "gpu"}
    assert resources(first)["limits"] == {"memory": "9Gi", "nvidia.com/gpu": "1"}
    assert resources(second)["limits"] == {"memory": "5Gi", "nvidia.com/gpu": "1"}
    assert second["replicas"] == 0
    scalers = [item["spec"] for item in release.list("horizontalpodautoscalers", "autoscaling/v2")]
    most = {scaler["scaleTargetRef"]["name"]: scaler["maxReplicas"] for scaler in scalers}
    assert most == {FIRST: 7, "glm-offload-layers-46": 4}
    eventually(lambda: layers_of(release, {}) == ["0-20", "0-20", "46", "46"])


def test_a_cpu_shard_gets_room_for_its_weights_or_else_no_limit(release):
    limited = {"layers": "46", "resources": {"limits": {"memory": "1Gi"}}}
    shards = [{"layers": "0-20", "weightsGiB": 87.5}, "21-45", limited]
    notes = release.apply_on_cpu(model=MODEL, shards=shards)
    sized, unsized, limited = deployments(release).values()
    # The queue, gRPC's buffers twice, and the base of a server with expert layers.
    overhead = 256 + 2 * 256 + 512
    assert resources(sized) == {
        "limits": {"cpu": "4", "memory": f"{89600 + overhead}Mi"},
        "requests": {"cpu": "4", "ephemeral-storage": f"{89600 + 1024}Mi"},
    }
    assert sized["progressDeadlineSeconds"] == 3600 + 60 * 87.5
    assert resources(unsized) == {
        "limits": {"cpu": "4"},
        "requests": {"cpu": "4", "memory": f"{1296 + overhead}Mi"},
    }
    assert resources(limited) == {"limits": {"cpu": "4", "memory": "1Gi"}, "requests": {"cpu": "4"}}
    assert "too small: 21-45." in notes

    eventually(lambda: len(release.list("pods")) == 3)
    for deployment, apart in (sized, ["0-20"]), (unsized, ["0-20", "21-45", "46"]):
        (spread,) = deployment["template"]["spec"]["topologySpreadConstraints"]
        assert layers_of(release, spread["labelSelector"]["matchLabels"]) == apart


def test_weights_take_no_memory_beside_a_gpu_and_no_disk_beside_a_volume(release):
    volume = {"persistentVolumeClaim": {"claimName": "weights"}}
    for values in (
        {"model": MODEL, "weights": {"cacheVolume": volume}},
        {"model": "/models/a", "weights": {"volume": volume}},
        {"model": "synthetic:glm-4.5-air"},
    ):
        release.apply(**values, shards=[{"layers": "0-20", "weightsGiB": 70}])
        assert resources(deployments(release)[FIRST]) == {
            "limits": {"memory": "5Gi", "nvidia.com/gpu": "1"},
            "requests": {"cpu": "4"},
        }


def test_long_names_and_lists_give_valid_and_distinct_objects(release):
    even, odd = (",".join(map(str, range(start, 92, 2))) for start in (0, 1))
    notes = release.apply(name="a" * 53, model=MODEL, shards=[odd, even, "1000-1023"])
    eventually(lambda: len(release.list("pods")) == 3)
    found = [layers_of(release, s["selector"]) for s in targeted_services(release, notes)]
    assert found == [[odd], [even], ["1000-1023"]]


def test_changing_the_list_leaves_the_other_shards_alone(release):
    release.apply(model=MODEL, shards=["0-20", "21-30", "31-45"])
    before = release.by_name("deployments", "apps/v1")[FIRST]
    release.apply(model=MODEL, shards=["21-45", "0-10,11-20"])
    after = release.by_name("deployments", "apps/v1")
    assert list(after) == [FIRST, SECOND]
    assert after[FIRST]["metadata"]["uid"] == before["metadata"]["uid"]
    assert after[FIRST]["spec"] == before["spec"]
