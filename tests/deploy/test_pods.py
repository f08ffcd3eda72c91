"""The real server, started with the arguments, variables and volumes of the chart's pods."""

import threading

import torch
from certificates import Authority
from commands import CHART, TIMEOUT, eventually, fetch
from container import ADDRESS, empty_volume
from harness import Stub, run_cli
from pod import Pod


def verify(pod, model, *flags, token="a-guess"):
    env = {"GLM_OFFLOAD_TOKEN": token}
    return run_cli("verify", model, f"--target={pod.target}", *flags, env=env)


def test_the_gpu_pod_fails_without_a_gpu(release, from_volume, tmp_path):
    values, claims = from_volume
    release.apply(**values)
    result = Pod(release, tmp_path, claims).run()
    assert result.returncode == 1
    assert "listening" in result.stderr and "CUDA" in result.stderr.splitlines()[-1]


def test_a_pod_answers_probes_and_calls_in_both_families(release, from_volume, tmp_path):
    values, claims = from_volume
    release.apply_on_cpu(**values, auth={"enabled": False})
    with Pod(release, tmp_path, claims) as pod:
        pod.await_ready()
        for host in ADDRESS, "[::1]":
            assert fetch(f"http://{host}:9464/readyz")[0] == 200
            assert Stub(f"{host}:50051").forward(0, torch.ones(1, 64)).shape == (1, 64)
    # The cluster then picks its own family.
    assert "ipFamil" not in release.cluster.helm("template", CHART, "--set", "model=a/b")


def test_a_download_fails_only_readiness_and_is_kept(release, hub, model, tmp_path):
    downloading, proceed = threading.Event(), threading.Event()

    def hold(request, reply):
        if request.to_storage:
            downloading.set()
            proceed.wait(TIMEOUT)
        return reply

    hub.tamper = hold
    release.add_secret("hub", {"token": hub.required_token})
    cache = {"persistentVolumeClaim": {"claimName": "cache"}}
    release.apply_on_cpu(
        model=hub.model,
        weights={"hubTokenSecret": "hub", "cacheVolume": cache},
        extraEnv=[{"name": "HF_ENDPOINT", "value": hub.url}],
    )
    pod = Pod(release, tmp_path, {"cache": empty_volume(tmp_path / "claim")})
    with pod:
        assert downloading.wait(TIMEOUT)
        assert pod.passes("startup") and pod.passes("liveness") and not pod.passes("readiness")
        proceed.set()
        pod.await_ready()
        assert "UNAUTHENTICATED" in verify(pod, model).stderr
        assert verify(pod, model, token=release.token()).returncode == 0
    hub.forget_traffic()
    with pod:
        pod.await_ready()
    assert not hub.requests


def test_a_stopping_pod_leaves_the_service_before_it_stops_serving(release, from_volume, tmp_path):
    values, claims = from_volume
    release.apply_on_cpu(**values, auth={"enabled": False}, shutdown={"delaySeconds": TIMEOUT})
    with Pod(release, tmp_path, claims) as pod:
        pod.await_ready()
        pod.terminate()
        eventually(lambda: not pod.passes("readiness"))
        assert pod.passes("liveness")
        assert Stub(pod.target).forward(0, torch.ones(1, 64)).shape == (1, 64)


def test_mutual_tls_with_a_token_of_ones_own(release, from_volume, model, tmp_path):
    values, claims = from_volume
    authority = Authority(tmp_path, "authority")
    cert, key = authority.issue("server")
    caller_cert, caller_key = authority.issue("caller")
    release.add_secret("tls", {"tls.crt": cert.read_text(), "tls.key": key.read_text()})
    release.add_secret("ca", {"ca.crt": authority.file.read_text(), "tls.key": "private"})
    # As "kubectl create secret --from-file" stores it.
    release.add_secret("mine", {"token": "my-token\n"})
    release.apply_on_cpu(
        **values,
        auth={"existingSecret": "mine"},
        tls={"existingSecret": "tls", "clientCaSecret": "ca"},
        shutdown={"delaySeconds": 0},
    )
    trust = f"--tls_ca_file={authority.file}", "--tls_server_name=localhost"
    identity = f"--tls_cert_file={caller_cert}", f"--tls_key_file={caller_key}"
    with Pod(release, tmp_path, claims) as pod:
        pod.await_ready()
        assert verify(pod, model, *trust, *identity, token="my-token").returncode == 0
        assert "UNAUTHENTICATED" in verify(pod, model, *trust, *identity).stderr
        assert "UNAVAILABLE" in verify(pod, model, *trust, token="my-token").stderr
        assert pod.run("ls", "/client-ca").stdout == "ca.crt\n"
        pod.terminate()
        assert pod.process.wait(pod.spec["terminationGracePeriodSeconds"]) == 0


def test_tokens_rotate_in_a_running_pod(release, from_volume, model, tmp_path):
    values, claims = from_volume
    release.apply_on_cpu(**values)
    old = release.token()
    with Pod(release, tmp_path, claims) as pod:
        pod.await_ready()
        release.apply_on_cpu(**values, auth={"token": f"# Rotating.\nvllm new-token\n{old}\n"})
        pod.update_secrets()
        for token in "new-token", old:
            assert verify(pod, model, token=token).returncode == 0
        # As the notes tell a caller to use the Secret.
        assert pod.run("glm-offload", "info", "--auth_token_file=/auth/token").returncode == 0

        release.apply_on_cpu(**values, auth={"token": "vllm new-token"})
        pod.update_secrets()
        eventually(lambda: "UNAUTHENTICATED" in verify(pod, model, token=old).stderr)
        assert verify(pod, model, token="new-token").returncode == 0
    assert release.only("deployments", "apps/v1")["metadata"]["generation"] == 1
