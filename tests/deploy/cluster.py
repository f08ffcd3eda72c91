"""A real Kubernetes control plane with no nodes, and Helm releases on it."""

import base64
import contextlib
import json
import ssl
import urllib.request

from certificates import Authority
from commands import CHART, daemon, eventually, fetch, run

URL = "https://localhost:6443"
TOKEN = "test-admin"
CONTROLLERS = "deployment,replicaset,serviceaccount,disruption,horizontalpodautoscaling"
MONITORING = "monitoring.coreos.com/v1"


class Cluster:
    def __init__(self, folder):
        self._folder = folder
        self._authority = Authority(folder, "authority")
        self.cert, self.key = self._authority.issue("server")
        self._tls = ssl.create_default_context(cafile=self._authority.file)
        # Python 3.13 would also demand a key usage of the authority.
        self._tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        self._kubeconfig = folder / "kubeconfig"

    @contextlib.contextmanager
    def running(self):
        server = {"server": URL, "certificate-authority": str(self._authority.file)}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": TOKEN}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._kubeconfig.write_text(json.dumps(config))
        (self._folder / "tokens").write_text(f"{TOKEN},admin,1,system:masters\n")
        with (
            daemon("etcd", "--data-dir", self._folder / "etcd"),
            daemon(
                "kube-apiserver",
                "--etcd-servers=http://127.0.0.1:2379",
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--service-cluster-ip-range=192.0.2.0/24",
                "--endpoint-reconciler-type=none",
                f"--tls-cert-file={self.cert}",
                f"--tls-private-key-file={self.key}",
                f"--token-auth-file={self._folder / 'tokens'}",
                f"--service-account-issuer={URL}",
                f"--service-account-key-file={self.cert}",
                f"--service-account-signing-key-file={self.key}",
            ),
        ):
            eventually(lambda: self.request("GET", "/readyz")[0] == 200)
            self._add_monitoring_kinds()
            with daemon(
                "kube-controller-manager",
                f"--kubeconfig={self._kubeconfig}",
                f"--controllers={CONTROLLERS}",
                "--horizontal-pod-autoscaler-sync-period=1s",
                "--leader-elect=false",
                "--secure-port=0",
            ):
                yield self

    def _add_monitoring_kinds(self):
        """The Prometheus Operator's two kinds, without their schemas."""
        group, version = MONITORING.split("/")
        anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        served = {"served": True, "storage": True, "schema": {"openAPIV3Schema": anything}}
        for kind in "ServiceMonitor", "PrometheusRule":
            plural = kind.lower() + "s"
            spec = {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": version} | served],
            }
            definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
            self.create(definitions, f"{plural}.{group}", spec=spec)

    def request(self, method, path, body=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": f"application/{kind}"}
        data = body and json.dumps(body).encode()
        return fetch(urllib.request.Request(URL + path, data, headers, method=method), self._tls)

    def call(self, method, path, body=None):
        status, text = self.request(method, path, body)
        assert status < 300, text
        return json.loads(text)

    def create(self, path, name, labels=None, **fields):
        self.call("POST", path, {"metadata": {"name": name, "labels": labels}} | fields)

    def helm(self, *arguments, **options):
        env = {"HOME": str(self._folder), "KUBECONFIG": str(self._kubeconfig)}
        return run("env", *(f"{k}={v}" for k, v in env.items()), "helm", *arguments, **options)


class Release:
    """The chart in a namespace of its own, which enforces the restricted Pod Security profile."""

    def __init__(self, cluster, namespace):
        self.cluster = cluster
        self.namespace = namespace
        restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
        cluster.create("/api/v1/namespaces", namespace, restricted)

    def apply(self, *arguments, name="glm-offload", chart=CHART, **values):
        """Installs or upgrades, and returns the notes."""
        return self.cluster.helm(
            *["upgrade", "--install", name, chart, "--namespace", self.namespace],
            *[*arguments, "--values", "-"],
            input=json.dumps(values),
        )

    def apply_on_cpu(self, *arguments, **values):
        return self.apply("--values", CHART / "values-cpu.yaml", *arguments, **values)

    def path(self, plural, api="v1"):
        return f"/{'api' if api == 'v1' else 'apis'}/{api}/namespaces/{self.namespace}/{plural}"

    def list(self, plural, api="v1", labels=None):
        selector = ",".join(f"{key}={value}" for key, value in (labels or {}).items())
        return self.cluster.call("GET", f"{self.path(plural, api)}?labelSelector={selector}")[
            "items"
        ]

    def by_name(self, plural, api="v1"):
        return {item["metadata"]["name"]: item for item in self.list(plural, api)}

    def only(self, plural, api="v1", labels=None):
        (found,) = eventually(lambda: self.list(plural, api, labels))
        return found

    def add_secret(self, name, data):
        self.cluster.create(self.path("secrets"), name, stringData=data)

    def edit_secret(self, name, data):
        self.cluster.call("PATCH", f"{self.path('secrets')}/{name}", {"stringData": data})

    def secret(self, name):
        data = self.cluster.call("GET", f"{self.path('secrets')}/{name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def token(self):
        return self.secret("glm-offload-token")["token"]
