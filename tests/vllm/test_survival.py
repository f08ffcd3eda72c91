"""Servers that come late or restart, and the credentials for them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from certificates import Authority
from harness import Server, await_true
from vllm_support import Engine, assert_matches, free_port, generate, refusal

from engine import EngineError

TOKEN = "a-token-that-no-log-may-show"


def test_it_waits_for_a_server_and_rides_out_its_restart(glm, folder, tuned_folder, tmp_path):
    authority, log = Authority(tmp_path, "authority"), tmp_path / "log"
    certificate, key = authority.issue("server")
    (tmp_path / "token").write_text(TOKEN + "\n")
    log.touch()
    target = f"127.0.0.1:{free_port()}"
    flags = [f"--listen={target}", "--layers=all", f"--auth_token_file={tmp_path / 'token'}"]
    flags += [f"--tls_cert_file={certificate}", f"--tls_key_file={key}"]
    env = {
        "GLM_OFFLOAD_TARGET": target,
        "GLM_OFFLOAD_TOKEN_FILE": str(tmp_path / "token"),
        "GLM_OFFLOAD_TLS_CA_FILE": str(authority.file),
    }

    def once_it_waits(function, *arguments):
        def warnings():
            return log.read_text().count("Waiting for a server")

        before, future = warnings(), pool.submit(function, *arguments)
        await_true(lambda: future.done() or warnings() > before)
        assert not future.done(), future.result()
        return future

    with ThreadPoolExecutor() as pool:
        starting = once_it_waits(Engine, folder, {}, env, log)
        with Server(folder, *flags):
            engine = starting.result()
        with engine:
            (tmp_path / "token").write_text(TOKEN + "-rotated\n")
            generating = once_it_waits(engine.call, generate)
            with Server(folder, *flags):
                assert_matches(glm, generating.result())
            with Server(tuned_folder, *flags), pytest.raises(EngineError, match="ModelMismatch"):
                engine.call(generate)
    assert TOKEN not in log.read_text()


def test_the_wait_has_an_end_that_names_the_target(folder, tmp_path):
    reason = refusal(folder, {"target": f"unix:{tmp_path}/socket", "startup_timeout": 0.01})
    assert f"after 0.01 s, not ready within the timeout: unix:{tmp_path}/socket: " in reason
