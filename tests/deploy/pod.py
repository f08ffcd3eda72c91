"""Does a kubelet's job for one pod that the control plane admitted."""

from commands import eventually, fetch
from container import ADDRESS, Container, empty_volume, server_image


class Pod(Container):
    def __init__(self, release, folder, claims=None):
        """`claims` gives the folder behind each persistent volume claim."""
        self._release = release
        pod = release.only("pods")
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
        super().__init__(
            server_image(self.container["image"]),
            self.container["args"],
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
        empty_volume(folder)
        if source := volume.get("secret"):
            data = self._release.secret(source["secretName"])
            for item in source.get("items", [{"key": key, "path": key} for key in data]):
                (folder / item["path"]).write_text(data[item["key"]])
        return folder

    def address(self, port_name):
        ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        return f"{ADDRESS}:{ports[port_name]}"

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
