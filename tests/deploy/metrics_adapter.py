"""Stands in for prometheus-adapter: serves a pod's series by name, as its default rules do."""

import contextlib
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from prometheus import query

GROUP, VERSION = "custom.metrics.k8s.io", "v1beta2"


def reply(path):
    match unquote(urlsplit(path).path).split("/")[4:]:
        case ["namespaces", namespace, "pods", "*", metric]:
            items = [
                {
                    "describedObject": {"kind": "Pod", "name": labels["pod"]},
                    "metric": {"name": metric},
                    "value": f"{round(value * 1000)}m",
                }
                for labels, value in query(f'sum by (pod) ({metric}{{namespace="{namespace}"}})')
            ]
            return {"apiVersion": f"{GROUP}/{VERSION}", "kind": "MetricValueList", "items": items}
    resource = {"name": "pods/*", "kind": "MetricValueList", "namespaced": True, "verbs": ["get"]}
    listing = {"groupVersion": f"{GROUP}/{VERSION}", "resources": [resource]}
    return {"apiVersion": "v1", "kind": "APIResourceList"} | listing


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if not self.path.startswith(f"/apis/{GROUP}/"):
            return self.send_error(404)
        body = json.dumps(reply(self.path)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)


@contextlib.contextmanager
def metrics_adapter(release):
    cluster, registry = release.cluster, "/apis/apiregistration.k8s.io/v1/apiservices"
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cluster.cert, cluster.key)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        here = {"type": "ExternalName", "externalName": "localhost"}
        cluster.create(release.path("services"), "adapter", spec=here)
        spec = {
            "group": GROUP,
            "version": VERSION,
            "groupPriorityMinimum": 100,
            "versionPriority": 100,
            "insecureSkipTLSVerify": True,
            "service": {
                "namespace": release.namespace,
                "name": "adapter",
                "port": server.server_port,
            },
        }
        cluster.create(registry, f"{VERSION}.{GROUP}", spec=spec)
        try:
            yield
        finally:
            cluster.call("DELETE", f"{registry}/{VERSION}.{GROUP}")
            server.shutdown()
