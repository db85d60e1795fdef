"""The examples with tenants: each file against its own tool, and against the others."""

import os
import re
import shutil
import sys

import pytest
import yaml

from kvd.daemon.config.settings import Settings
from kvd.daemon.config.tenants import check_tenants
from tests.deploy.programs import DEPLOY, run
from tests.deploy.test_kubernetes import KUBERNETES, built, host_paths, on_the_host, variables

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SYSTEMD = DEPLOY / "systemd"


def tenants_in(text):
    settings = Settings(**tomllib.loads(text))
    check_tenants(settings.tenants, "/run/kvd/kvd.sock", settings.pool_size)
    assert not settings.peer_allow
    return settings.tenants


def test_systemd_gives_the_daemon_its_tenants_groups_and_folder(tmp_path):
    (tmp_path / "etc").mkdir()
    for file in ("sysusers.conf", "tenants/sysusers.conf"):
        plan = run("systemd-sysusers", "--dry-run", f"--root={tmp_path}", SYSTEMD / file)
    groups = re.findall(r"Creating group '(.*)' with GID (\d+)", plan)
    text = "".join((SYSTEMD / name).read_text() for name in ("kvd.toml", "tenants/kvd.toml"))
    for name, number in groups:
        text = text.replace(f'"{name}"', number)
    tenants = tenants_in(text).values()
    assert [tenant.group for tenant in tenants] == [int(number) for _, number in groups]

    drop_in = (SYSTEMD / "tenants/tenants.conf").read_text()
    keys = dict(re.findall(r"^(\w+)=(.*)", drop_in, re.M))
    assert keys["SupplementaryGroups"].split() == [name for name, _ in groups]
    (folder,) = {os.path.dirname(os.path.dirname(tenant.socket)) for tenant in tenants}
    assert keys["ReadWritePaths"] == folder
    assert f"\nd {folder} 0755 kvd kvd -\n" in (SYSTEMD / "tenants/tmpfiles.conf").read_text()

    unit = tmp_path / "kvd.service"
    unit.write_text((SYSTEMD / unit.name).read_text().replace("/usr/local/bin/kvd", "/bin/true"))
    (tmp_path / "kvd.service.d").mkdir()
    (tmp_path / "kvd.service.d/tenants.conf").write_text(drop_in)
    assert "kvd" not in run("systemd-analyze", "verify", unit)
    # The unit forbids @privileged, which has chown, and the drop-in allows that again.
    report = run("systemd-analyze", "security", "--offline=true", unit)
    assert re.search(r"@privileged is included \(e.g. \w*chown\w* is allowed", report)


@pytest.mark.parametrize("variant", ["cpu", "gpu"])
def test_a_tenants_pod_shares_only_its_own_folder_with_the_daemon(variant, tmp_path):
    schemas = pytest.importorskip("kubernetes_validate", reason="pip install kubernetes-validate")
    root = shutil.copytree(KUBERNETES, tmp_path / "kubernetes")
    with open(root / variant / "kustomization.yaml", "a") as file:
        file.write("components: [../tenants]\n")
    patch = {"resources": ["engine.yaml"], "patches": [{"path": "tenants/engine.yaml"}]}
    (root / "kustomization.yaml").write_text(yaml.safe_dump(patch))
    objects = built(root / variant) | built(root)
    for kind in ("DaemonSet", "ConfigMap", "Pod"):
        assert schemas.validate(objects[kind], "1.28", strict=True) == "1.28"

    daemon, engine = objects["DaemonSet"]["spec"]["template"]["spec"], objects["Pod"]["spec"]
    (container,), settings = daemon["containers"], objects["ConfigMap"]
    (volume,) = (volume for volume in daemon["volumes"] if "configMap" in volume)
    (mount,) = (mount for mount in container["volumeMounts"] if mount["name"] == volume["name"])
    assert volume["configMap"]["name"] == settings["metadata"]["name"]
    assert variables(container)["KVD_CONFIG"] == f"{mount['mountPath']}/kvd.toml"
    assert {one["image"] for one in daemon["initContainers"]} == {container["image"]}

    tenants = tenants_in(settings["data"]["kvd.toml"])
    assert daemon["securityContext"]["supplementalGroups"] == [t.group for t in tenants.values()]
    (script,) = (one["command"][-1] for one in daemon["initContainers"] if one["name"] == "tenants")
    for tenant in tenants.values():
        assert f"-g {tenant.group} {os.path.dirname(tenant.socket)}\n" in script
        assert on_the_host(daemon, os.path.dirname(tenant.socket)) == os.path.dirname(tenant.socket)

    search = tenants["search"]
    assert on_the_host(engine, variables(engine["containers"][0])["KVD_SOCKET"]) == search.socket
    assert engine["securityContext"]["supplementalGroups"] == [search.group]
    assert host_paths(engine) == {os.path.dirname(search.socket), "/var/cache/vllm-search"}
