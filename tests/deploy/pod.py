"""Does a kubelet's job for one pod that the control plane admitted."""

import tempfile
from pathlib import Path

from commands import eventually, fetch
from container import ADDRESS, Container, empty_volume, server_image


class Pod(Container):
    def __init__(self, release, folder, claims=None, labels=None, host=None):
        """`claims` gives the folder behind each persistent volume claim.

        Pods share a network, so those that run together each need a loopback `host`.
        """
        self._release, self._folder, self._host = release, folder, host or ADDRESS
        pod = release.only("pods", labels=labels)
        self.labels = pod["metadata"]["labels"]
        self.name, self.spec = pod["metadata"]["name"], pod["spec"]
        (self.container,) = self.spec["containers"]
        self.target = self.address("grpc")

        volumes = {
            volume["name"]: self._volume(volume, folder / volume["name"], claims)
            for volume in self.spec["volumes"]
        }
        mounts = {"read_only": {}, "writable": {}}
        for mount in self.container["volumeMounts"]:
            kind = "read_only" if mount.get("readOnly") else "writable"
            mounts[kind][mount["mountPath"]] = volumes[mount["name"]]
            assert "subPath" not in mount, "the kubelet would never update it"
        self.update_secrets()
        listen = [f"--listen={self.target}", f"--http_listen={self.address('http')}"]
        super().__init__(
            server_image(self.container["image"]),
            self.container["args"] + (listen if host else []),
            {entry["name"]: self._value(entry) for entry in self.container["env"]},
            user="{runAsUser}:{runAsGroup}".format(**self.spec["securityContext"]),
            **mounts,
        )

    def _value(self, entry):
        if "value" in entry:
            return entry["value"]
        source = entry["valueFrom"]["secretKeyRef"]
        return self._release.secret(source["name"])[source["key"]]

    def _volume(self, volume, folder, claims):
        if claim := volume.get("persistentVolumeClaim"):
            return claims[claim["claimName"]]
        folder.parent.mkdir(exist_ok=True)
        return empty_volume(folder)

    def update_secrets(self):
        """As the kubelet does: each file is a link through ..data, which moves to a new folder."""
        for volume in self.spec["volumes"]:
            if not (source := volume.get("secret")):
                continue
            folder = self._folder / volume["name"]
            version = empty_volume(Path(tempfile.mkdtemp(prefix="..", dir=folder)))
            data = self._release.secret(source["secretName"])
            for item in source.get("items", [{"key": key, "path": key} for key in data]):
                (version / item["path"]).write_text(data[item["key"]])
                if not (folder / item["path"]).is_symlink():
                    (folder / item["path"]).symlink_to(Path("..data", item["path"]))
            (folder / "..data_tmp").symlink_to(version.name)
            (folder / "..data_tmp").replace(folder / "..data")

    def address(self, port_name):
        ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        return f"{self._host}:{ports[port_name]}"

    def passes(self, probe):
        request = self.container[f"{probe}Probe"]["httpGet"]
        return fetch(f"http://{self.address(request['port'])}{request['path']}")[0] == 200

    def await_ready(self):
        eventually(lambda: self.process.poll() is not None or self.passes("readiness"))
        assert self.process.poll() is None
        since = {"status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"}
        status = {"phase": "Running", "conditions": [{"type": "Ready"} | since]}
        path = f"{self._release.path('pods')}/{self.name}/status"
        self._release.cluster.call("PATCH", path, {"status": status})
