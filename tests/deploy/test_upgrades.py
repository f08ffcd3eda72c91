"""Upgrades from each chart in released/, which holds what "helm package" made of earlier ones."""

from pathlib import Path

import pytest
from cluster import MONITORING

ON = {"enabled": True}
VALUES = {"model": "zai-org/GLM-4.5", "serviceMonitor": ON, "prometheusRule": ON, "autoscaling": ON}
KINDS = {
    "deployments": "apps/v1",
    "services": "v1",
    "poddisruptionbudgets": "policy/v1",
    "horizontalpodautoscalers": "autoscaling/v2",
    "servicemonitors": MONITORING,
}
RELEASED = sorted(Path(__file__).with_name("released").iterdir())

pytestmark = pytest.mark.parametrize("earlier", RELEASED, ids=lambda path: path.stem)


def identities(release):
    return {
        (plural, name): item["metadata"]["uid"]
        for plural, api in KINDS.items()
        for name, item in release.by_name(plural, api).items()
    }


# Helm 3 applies on the client. With --reuse-values, values that are new in this chart are absent.
@pytest.mark.parametrize("flag", ["--server-side=true", "--server-side=false", "--reuse-values"])
def test_a_release_upgrades_in_place(release, earlier, flag):
    release.apply(flag, chart=earlier, **VALUES)
    token, before = release.token(), identities(release)
    resources = release.only("pods")["spec"]["containers"][0]["resources"]
    release.apply(flag, **VALUES)
    assert release.token() == token and identities(release) == before
    (server,) = release.only("deployments", "apps/v1")["spec"]["template"]["spec"]["containers"]
    assert "--auth_token_file=/auth/token" in server["args"]
    assert [variable["name"] for variable in server["env"]] == ["HF_HOME", "GLM_OFFLOAD_TOKEN_FILE"]
    assert server["resources"]["limits"] == resources["limits"]


def test_a_release_can_be_split_and_joined_again(release, earlier):
    release.apply(chart=earlier, **VALUES)
    token, whole = release.token(), set(identities(release))
    old_pod = release.only("pods")["metadata"]["labels"]

    release.apply("--reuse-values", shards=["0-20", "21-45"])
    split = set(identities(release))
    assert len(split) == 2 * len(whole) and not split & whole
    for service in release.list("services"):
        assert not service["spec"]["selector"].items() <= old_pod.items()
    assert release.token() == token

    release.apply(**VALUES)
    assert set(identities(release)) == whole and release.token() == token
