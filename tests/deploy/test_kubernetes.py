"""The manifests against Kubernetes' own schemas, each other, the image and a real daemon."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.daemons import free_port, wait_until
from tests.deploy.programs import DEPLOY, ROOT, fetch, run

KUBERNETES = DEPLOY / "kubernetes"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ")
DAEMON = yaml.safe_load((KUBERNETES / "cpu/daemonset.yaml").read_text())["spec"]["template"]["spec"]
ENGINE = yaml.safe_load((KUBERNETES / "engine.yaml").read_text())


def built(variant):
    objects = yaml.safe_load_all(run("kustomize", "build", KUBERNETES / variant))
    return {one["kind"]: one for one in objects}


def instructions(name):
    return [shlex.split(line) for line in re.findall(f"^{name} (.*)", DOCKERFILE, re.M)]


def variables(container):
    return {one["name"]: one["value"] for one in container["env"]}


def daemon_variables():
    image = dict(pair.split("=", 1) for line in instructions("ENV") for pair in line)
    return image | variables(DAEMON["containers"][0])


def on_the_host(pod, path):
    """Where a file of the pod's container lies on its node."""
    folder, name = os.path.split(path)
    (mount,) = (m for m in pod["containers"][0]["volumeMounts"] if m["mountPath"] == folder)
    (volume,) = (v for v in pod["volumes"] if v["name"] == mount["name"])
    return f"{volume['hostPath']['path']}/{name}"


def host_paths(pod):
    return {volume["hostPath"]["path"] for volume in pod["volumes"] if "hostPath" in volume}


@pytest.mark.parametrize("version", ["1.28", "1.36"])
@pytest.mark.parametrize("variant", ["cpu", "gpu", "engine"])
def test_manifests_fit_the_schemas(variant, version):
    schemas = pytest.importorskip("kubernetes_validate", reason="pip install kubernetes-validate")
    objects = {"Pod": ENGINE} if variant == "engine" else built(variant)
    assert set(objects) in ({"Pod"}, {"Namespace", "PriorityClass", "NetworkPolicy", "DaemonSet"})
    for one in objects.values():
        assert schemas.validate(one, version, strict=True) == version
        with pytest.raises(schemas.ValidationError):
            schemas.validate(one | {"spec": one.get("spec", {}) | {"typo": 1}}, version, True)


@pytest.mark.parametrize("variant", ["cpu", "gpu"])
def test_the_daemon_has_a_priority_and_strangers_reach_only_its_metrics(variant):
    objects = built(variant)
    pod, policy = objects["DaemonSet"]["spec"]["template"], objects["NetworkPolicy"]
    assert pod["spec"]["priorityClassName"] == objects["PriorityClass"]["metadata"]["name"]
    assert 0 < objects["PriorityClass"]["value"] <= 10**9  # higher ones are the system's

    daemons = {"matchLabels": pod["metadata"]["labels"]}
    (metrics,) = pod["spec"]["containers"][0]["ports"]
    assert policy["metadata"]["namespace"] == objects["DaemonSet"]["metadata"]["namespace"]
    assert policy["spec"] == {
        "podSelector": daemons,
        "policyTypes": ["Ingress"],
        "ingress": [
            {"from": [{"podSelector": daemons}]},
            {"ports": [{"protocol": "TCP", "port": metrics["containerPort"]}]},
        ],
    }
    assert not pod["spec"].get("hostNetwork")  # no policy holds there


def test_the_engine_and_the_daemon_share_one_directory_and_no_namespace():
    engine = ENGINE["spec"]
    theirs = on_the_host(engine, variables(engine["containers"][0])["KVD_SOCKET"])
    assert theirs == on_the_host(DAEMON, daemon_variables()["KVD_SOCKET"])
    assert host_paths(engine) & host_paths(DAEMON) == {os.path.dirname(theirs)}
    assert not {"hostIPC", "hostPID", "hostNetwork"} & {*engine, *DAEMON}

    user, group = (DAEMON["securityContext"][key] for key in ("runAsUser", "runAsGroup"))
    assert group in engine["securityContext"]["supplementalGroups"]
    assert instructions("USER") == [[f"{user}:{group}"]]
    assert f"chown {user}:{group} " in DAEMON["initContainers"][0]["command"][-1]


def test_the_engine_is_another_user_and_so_passes_descriptors():
    assert "runAsUser" not in ENGINE["spec"]["securityContext"]
    _, config = ENGINE["spec"]["containers"][0]["args"]
    assert json.loads(config)["kv_connector_extra_config"] == {"cuda_vmm": True}


def test_the_gpu_variant_sees_the_devices_and_claims_none():
    (container,) = built("gpu")["DaemonSet"]["spec"]["template"]["spec"]["containers"]
    assert variables(container)["NVIDIA_VISIBLE_DEVICES"] == "all"
    assert variables(container).items() > variables(DAEMON["containers"][0]).items()
    assert "gpu" not in str(container["resources"])


@pytest.mark.parametrize("variant", ["cpu", "gpu"])
def test_the_disk_component_gives_the_daemon_a_folder_on_the_node(variant, tmp_path):
    schemas = pytest.importorskip("kubernetes_validate", reason="pip install kubernetes-validate")
    folder = shutil.copytree(KUBERNETES, tmp_path / "kubernetes") / variant
    with open(folder / "kustomization.yaml", "a") as file:
        file.write("components: [../disk]\n")
    daemon_set = built(folder)["DaemonSet"]
    assert schemas.validate(daemon_set, "1.28", strict=True) == "1.28"
    pod = daemon_set["spec"]["template"]["spec"]
    settings = variables(pod["containers"][0])
    assert on_the_host(pod, f"{settings['KVD_DISK_PATH']}/data") == "/nvme0/kvd/data"
    assert settings.items() > variables(DAEMON["containers"][0]).items()
    assert {one["image"] for one in pod["initContainers"]} == {pod["containers"][0]["image"]}


def test_the_image_copies_only_what_its_context_has():
    allowed = set(re.findall("^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    lines = [line for line in instructions("COPY") if not line[0].startswith("--from")]
    assert {source for line in lines for source in line[:-1]} == allowed
    assert all((ROOT / source).exists() for source in allowed)


def test_a_daemon_with_the_pods_settings_passes_its_probes(tmp_path):
    (container,) = DAEMON["containers"]
    settings = {k: v for k, v in daemon_variables().items() if k.startswith("KVD_")}
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    probes = [container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
    assert {f":{ports[probe['port']]}" for probe in probes} == {settings["KVD_METRICS_LISTEN"]}
    assert on_the_host(DAEMON, settings["KVD_POOL_FILE"]).startswith("/dev/shm/")

    address = f"127.0.0.1:{free_port()}"
    here = {
        "KVD_SOCKET": f"{tmp_path}/kvd.sock",
        "KVD_POOL_FILE": f"{tmp_path}/kvd.pool",
        "KVD_POOL_SIZE": "8MiB",
        "KVD_METRICS_LISTEN": address,
    }
    assert set(here) <= set(settings)

    def passes(probe):
        assert daemon.poll() is None
        try:
            return fetch(f"http://{address}{probe['path']}") == "ok\n"
        except OSError:
            return False

    command = [sys.executable, "-m", "kvd", *container["args"]]
    daemon = subprocess.Popen(command, env=os.environ | settings | here)
    try:
        wait_until(lambda: passes(probes[0]), "the startup probe", timeout=200)
        assert all(passes(probe) for probe in probes)
        assert (tmp_path / "kvd.sock").is_socket() and (tmp_path / "kvd.pool").is_file()
    finally:
        daemon.kill()
        daemon.wait()
