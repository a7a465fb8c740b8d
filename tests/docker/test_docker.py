import json
import os
import re
import shlex
import shutil
import subprocess
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement

from tests.support.canned import Canned
from tests.support.serving import ROOT, serve_in_thread, write_model
from thinkgate.server.metrics import Metrics
from thinkgate.server.options.flags import parse_serve

DOCKER = ROOT / "docker"
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("THINKGATE_")}


def test_the_dashboard_asks_only_for_metrics_and_labels_that_exist():
    families = Metrics("model").registry.collect()
    labels = {sample.name: set(sample.labels) for family in families for sample in family.samples}
    panels = json.loads((DOCKER / "monitoring/dashboard.json").read_text())["panels"]
    for target in (target for panel in panels for target in panel["targets"]):
        names = re.findall(r"thinkgate:\w+", target["expr"])
        grouped = set(re.findall(r"by \((\w+)\)", target["expr"]))
        assert names and all(grouped <= labels[name] for name in names), target
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= grouped


def test_the_image_gets_every_package():
    dockerfile, kept = ((DOCKER / name).read_text() for name in ("Dockerfile", "Dockerfile.dockerignore"))
    for package in (path.parent.name for path in ROOT.glob("*/__init__.py")):
        assert f"COPY {package} {package}\n" in dockerfile and f"!{package}\n" in kept


def test_the_image_pins_every_dependency_within_its_declared_range():
    dockerfile, kept = ((DOCKER / name).read_text() for name in ("Dockerfile", "Dockerfile.dockerignore"))
    assert "--constraint constraints.txt" in dockerfile and "!docker/constraints.txt\n" in kept
    pins = dict(re.findall(r"^([\w-]+)==([\w.]+)$", (DOCKER / "constraints.txt").read_text(), re.MULTILINE))
    pins["torch"] = re.search(r"TORCH_VERSION=(\S+)", dockerfile)[1]
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    for requirement in map(Requirement, declared):
        assert requirement.name == "triton" or pins[requirement.name] in requirement.specifier


def test_the_default_flags_are_real_flags():
    command = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]["thinkgate"]["command"]
    (application,) = yaml.safe_load((DOCKER / "ray-serve.yaml").read_text())["applications"]
    for flags in (command.partition(":-")[2].rstrip("}"), application["args"]["flags"]):
        assert parse_serve(shlex.split(flags)).draft


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose on PATH (no engine)")
@pytest.mark.parametrize(("key", "address"), [(None, "127.0.0.1"), ("", "127.0.0.1"), ("k", "0.0.0.0")])
def test_compose_publishes_on_loopback_unless_given_a_key(key, address):
    command = ["docker-compose", "-f", DOCKER / "compose.yaml", "--profile=monitoring", "config"]
    environment = ENVIRONMENT if key is None else ENVIRONMENT | {"THINKGATE_API_KEY": key}
    services = yaml.safe_load(subprocess.check_output(command, env=environment))["services"]
    published = {name: [port["host_ip"] for port in service["ports"]] for name, service in services.items()}
    assert published == {"thinkgate": [address], "prometheus": ["127.0.0.1"], "grafana": ["127.0.0.1"]}
    mounts = [mount for service in services.values() for mount in service["volumes"]]
    assert all(os.path.isfile(mount["source"]) for mount in mounts if mount["type"] == "bind")


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize(("role", "valid", "status"), [("mage", 5, 0), ("cook", 0, 1)])
def test_the_stress_script_checks_every_answer(tmp_path, role, valid, status):
    engine = Canned(json.dumps({"name": "Ada", "age": 36, "role": role}))
    with serve_in_thread(write_model(tmp_path), engine, "--api-key", "k") as client:
        command = [DOCKER / "stress.sh", str(client.base_url), "--requests", "5", "--parallel", "2"]
        done = subprocess.run(command, env=ENVIRONMENT | {"THINKGATE_API_KEY": "k"}, capture_output=True)
        assert subprocess.run(command, env=ENVIRONMENT, capture_output=True).returncode == 1
    assert done.returncode == status and done.stdout.endswith(b"%d of 5 answers are valid\n" % valid)
