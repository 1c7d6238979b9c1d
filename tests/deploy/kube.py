"""A real API server, and the part of a kubelet's work that a member depends on."""

import base64
import json
import re
import secrets
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from processes import Arg, Failed, run, wait_for
from rig import CHART, Container, Image, Rig


class ApiServer:
    def __init__(self, rig: Rig, crds: list[str]) -> None:
        folder, token = rig.folder, secrets.token_hex()
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        run("openssl", "genrsa", "-out", folder / "accounts.key")
        rig.etcd(12379)
        rig.start(
            "kube-apiserver",
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:12379",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--cert-dir=.",
            "--token-auth-file=tokens",
            "--service-account-issuer=test",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
        )
        server = {
            "server": "https://127.0.0.1:6443",
            "certificate-authority": str(folder / "apiserver.crt"),
        }
        self.kubeconfig = folder / "kubeconfig"
        self.kubeconfig.touch(0o600)
        config = {
            "clusters": [{"name": "it", "cluster": server}],
            "users": [{"name": "it", "user": {"token": token}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "current-context": "it",
        }
        self.kubeconfig.write_text(json.dumps(config))
        wait_for("the API server", self.is_ready, 120)
        for crd in crds:
            self.kubectl("create", "--filename", crd)
        self.kubectl("wait", "--for=condition=Established", "crd", "--all")

    def kubectl(self, *args: Arg, stdin: str = "") -> str:
        return run("kubectl", "--kubeconfig", self.kubeconfig, *args, stdin=stdin)

    def is_ready(self) -> bool:
        try:
            return self.kubectl("get", "--raw=/readyz") == "ok"
        except Failed:
            return False


class Release:
    """The chart, in a namespace of its own that admits only restricted pods."""

    name = "orders-nsqshard"

    def __init__(self, api: ApiServer) -> None:
        self.api, self.namespace = api, f"test-{secrets.token_hex(4)}"
        self.pods: list[Pod] = []
        self.pod_ip = "127.0.2.1"
        api.kubectl("create", "namespace", self.namespace)
        label = "pod-security.kubernetes.io/enforce=restricted"
        api.kubectl("label", "namespace", self.namespace, label)
        self.kubectl("create", "serviceaccount", "default")

    def kubectl(self, *args: Arg, stdin: str = "") -> str:
        return self.api.kubectl("--namespace", self.namespace, *args, stdin=stdin)

    def install(self, environment: str, **values: object) -> None:
        run(
            *("helm", "upgrade", "--install", "orders", CHART),
            *("--kubeconfig", self.api.kubeconfig, "--namespace", self.namespace),
            *("--values", CHART / f"values-{environment}.yaml", "--values", "-"),
            stdin=json.dumps(values),
        )

    def get(self, kind: str, name: str = name) -> Any:
        return json.loads(self.kubectl("get", kind, name, "--output=json"))

    def add_secret(self, name: str, data: Mapping[str, str]) -> None:
        literals = [f"--from-literal={key}={value}" for key, value in data.items()]
        self.kubectl("create", "secret", "generic", name, *literals)

    def create_pod(self) -> Any:
        """As the ReplicaSet would, which is when the server judges its security."""
        pod = self.get("deployment")["spec"]["template"]
        pod |= {"apiVersion": "v1", "kind": "Pod"}
        pod["metadata"]["generateName"] = f"{self.name}-"
        created = self.kubectl("create", "-f-", "-ojson", stdin=json.dumps(pod))
        return json.loads(created)

    def start_pods(self, rig: Rig, image: Image, count: int) -> list["Pod"]:
        for _ in range(count):
            self.pods.append(Pod(rig, image, self))
        return self.pods[-count:]

    def files(self, source: Any) -> dict[str, str]:
        """What a volume, or one source of a projected volume, holds."""
        if "configMap" in source:
            return dict(self.get("configmap", source["configMap"]["name"])["data"])
        if "secret" in source:
            data = self.get("secret", source["secret"]["name"])["data"]
            return {
                item["path"]: base64.b64decode(data[item["key"]]).decode()
                for item in source["secret"]["items"]
            }
        parts = map(self.files, source["projected"]["sources"])
        return {path: text for part in parts for path, text in part.items()}


class Pod(Container):
    """The member's container, run with the user, files, variables and arguments of its spec."""

    def __init__(self, rig: Rig, image: Image, release: Release) -> None:
        pod = release.create_pod()
        self.release, self.id, self.spec = release, pod["metadata"]["name"], pod["spec"]
        (self.container,) = self.spec["containers"]
        self.volumes = rig.folder / self.id
        self.sync_volumes()

        fields = {"metadata.name": self.id, "status.podIP": release.pod_ip}
        env: dict[str, str] = {}

        def expand(text: str) -> str:
            return re.sub(r"\$\((\w+)\)", lambda it: env.get(it[1], it[0]), text)

        for variable in self.container["env"]:
            env[variable["name"]] = (
                expand(variable["value"])
                if "value" in variable
                else fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
            )
        options = [f"--env={name}={value}" for name, value in env.items()]
        for mount in self.container["volumeMounts"]:
            assert "subPath" not in mount, "such a mount is never updated"
            mode = "ro" if mount.get("readOnly") else "rw"
            folder = self.volumes / mount["name"]
            options.append(f"--volume={folder}:{mount['mountPath']}:{mode}")
        user = "{runAsUser}:{runAsGroup}".format(**self.spec["securityContext"])
        options += [f"--user={user}", f"--workingdir={self.container['workingDir']}"]
        ports = {it["name"]: it["containerPort"] for it in self.container["ports"]}
        port = ports[self.container["livenessProbe"]["httpGet"]["port"]]
        super().__init__(rig, image, options, port)
        self.start([expand(arg) for arg in self.container["args"]], len(release.pods))

    def sync_volumes(self) -> None:
        """Writes each volume as the kubelet does: a new folder, then a swap of `..data`."""
        for volume in self.spec["volumes"]:
            folder = self.volumes / volume["name"]
            folder.mkdir(parents=True, exist_ok=True)
            if "emptyDir" in volume:
                folder.chmod(0o777)
                continue
            version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
            version.chmod(0o755)
            for path, text in self.release.files(volume).items():
                (version / path).parent.mkdir(exist_ok=True)
                (version / path).write_text(text)
            (folder / "..next").symlink_to(version.name)
            (folder / "..next").rename(folder / "..data")
            for entry in version.iterdir():
                if not (folder / entry.name).is_symlink():
                    (folder / entry.name).symlink_to(f"..data/{entry.name}")

    def probe(self, kind: str) -> int:
        """As the kubelet does, at the pod's address."""
        ip, path = (
            self.release.pod_ip,
            self.container[f"{kind}Probe"]["httpGet"]["path"],
        )
        return self.get(path, f"[{ip}]" if ":" in ip else ip)[0]

    def delete(self) -> int:
        return self.stop(self.spec["terminationGracePeriodSeconds"])
