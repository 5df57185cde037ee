"""The Helm chart: its values, its objects on a real API server, and its pod's command line."""

import base64
import json
import re

import numpy as np
import pytest
import yaml

import kernelwire as kw
from certificates import issue
from cluster import start_cluster
from programs import CHART, attempt, commands, daemon, free_ports, http_get, run, wait_for

IMAGE = "--set=image.repository=example.com/kernelwire"
SECURE = "--set=tls.secretName=tls,tokens.secretName=tokens"
TOKEN = "a-token-that-is-long-enough-to-keep"
EVERYTHING = """
image: {tag: "1.0", pullSecrets: [registry]}
tls: {clientCaSecretName: clients}
ports: {grpc: 6000, metrics: 6001}
flags: {max_queued_jobs: 2000000, poll_microseconds: 0, lease_seconds: 0.5, log_format: text}
cache: {existingClaim: kernels}
rollout: {maxSurge: 25%, maxUnavailable: 0}
disruptionBudget: {maxUnavailable: 10%}
autoscaling: {enabled: true, minReplicas: 2}
monitoring: {serviceMonitor: true, alerts: true, dashboard: true, labels: {release: "true"}}
podAnnotations: {note: "a: b\\n{{ c }} # d"}
runtimeClassName: nvidia
priorityClassName: system-cluster-critical
nodeSelector: {pool: "007"}
tolerations: [{key: spot, operator: Exists}]
affinity:
  nodeAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - {weight: 1, preference: {matchExpressions: [{key: fast, operator: Exists}]}}
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with start_cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


def restricted_namespace(cluster, name):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.create(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
    )
    return name


def install(cluster, namespace, *values):
    """Install the chart, after the API server has found no unknown field and given no warning."""
    release = "fleet", CHART, "--namespace", namespace, IMAGE, *values
    cluster.kubectl(
        *("apply", "--filename=-", "--dry-run=server", "--validate=strict", "--warnings-as-errors"),
        input=cluster.helm("template", *release),
    )
    return cluster.helm("install", *release)


def operator_kind(kind):
    """Make the API server know one of the Prometheus operator's kinds, though not its fields."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


def test_the_chart_passes_lint_and_has_the_releases_version():
    run("helm", "lint", "--strict", CHART, IMAGE, SECURE)
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == kw.__version__


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("replica=2", "'replica' not allowed"),
        ("replicas=-1", "/replicas"),
        ("replicas=two", "/replicas"),
        ("device=tpu", "/device"),
        ("image.repository=", "/image/repository"),
        ("image.repository=example.com/kernelwire:0.1.0", "/image/repository"),
        ("tls.secret=tls", "'secret' not allowed"),
        ("tokens.secretName=Not A Name", "/tokens/secretName"),
        ("ports.grpc=443", "/ports/grpc"),
        ("flags.stream=2", "'stream' not allowed"),
        ("flags.streams=0", "/flags/streams"),
        ("flags.listen=unix:/tmp/socket", "'listen' not allowed"),
        ("drain.seconds=30s", "/drain/seconds"),
        ("resources.limits.memory=8GB", "/resources/limits/memory"),
        (r"resources.limits.nvidia\.com/gpu=2", "'nvidia.com/gpu' not allowed"),
        ("tls.secretName=", "or else insecure=true"),
        ("tokens.secretName=", "or else insecure=true"),
        ("tls.secretName=,tls.clientCaSecretName=ca", "needs tls.secretName"),
        ("ports.grpc=9464", "must differ"),
        ("autoscaling.minReplicas=9", "more than autoscaling.maxReplicas"),
        ("rollout.maxUnavailable=0%", "cannot both be 0"),
    ],
)
def test_a_wrong_value_stops_the_install_with_its_name(cluster, value, message):
    install = "helm", "install", "wrong", CHART, IMAGE, SECURE, f"--set={value}"
    result = attempt(*install, env=cluster.environment)
    assert result.returncode != 0
    assert message in result.stderr


def test_every_flag_of_the_server_is_a_value_or_is_left_out_on_purpose():
    usage = attempt("kernelwire-server", "--help").stdout
    schema = json.loads((CHART / "values.schema.json").read_text())
    set_by_chart = set(re.findall(r'"(\w+)"', (CHART / "templates/_helpers.tpl").read_text()))
    not_for_pods = {
        *("ready_file", "stop_with_stdin", "shared_memory_mib", "export_kernel"),
        *("pool_memory", "poison_memory"),
    }
    flags = set(re.findall(r"^    --(\w+) \(", usage, re.MULTILINE))
    offered = set(schema["properties"]["flags"]["properties"])
    assert offered <= flags
    assert flags - offered - set_by_chart == not_for_pods


def test_restricted_pods_are_admitted_and_each_takes_one_gpu(cluster):
    capacity = {"cpu": "64", "memory": "512Gi", "pods": "100", "nvidia.com/gpu": "2"}
    cluster.create(
        {
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": "two-gpus"},
            "spec": {"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]},
            "status": {"capacity": capacity, "allocatable": capacity},
        }
    )
    namespace = restricted_namespace(cluster, "gpus")
    notes = install(cluster, namespace, SECURE, "--set=replicas=3")
    assert 'kw.connect("fleet-kernelwire.gpus.svc:50051", ca="ca.crt", token=TOKEN)' in notes

    def placements():
        return sorted(
            pod["spec"].get("nodeName") or condition["message"]
            for pod in cluster.get(namespace, "pods")
            for condition in pod["status"].get("conditions", [])
        )

    wait_for(lambda: len(placements()) == 3)
    assert "Insufficient nvidia.com/gpu" in placements()[0]
    assert placements()[1:] == ["two-gpus", "two-gpus"]

    pods = [pod for pod in cluster.get(namespace, "pods") if "nodeName" in pod["spec"]]
    for pod, address, ready in zip(pods, ["10.0.0.1", "10.0.0.2"], ["True", "False"], strict=True):
        status = {
            "phase": "Running",
            "podIP": address,
            "podIPs": [{"ip": address}],
            "conditions": [{"type": "Ready", "status": ready}],
        }
        cluster.kubectl(
            *("patch", "pod", pod["metadata"]["name"], "-n", namespace, "--subresource=status"),
            f"--patch={json.dumps({'status': status})}",
        )

    def endpoints():
        return {
            endpoint["addresses"][0]: endpoint["conditions"]["ready"]
            for each in cluster.get(namespace, "endpointslices")
            for endpoint in each["endpoints"] or []
        }

    def budget():
        status = cluster.get(namespace, "poddisruptionbudgets")[0]["status"]
        return status["expectedPods"], status["currentHealthy"], status["disruptionsAllowed"]

    wait_for(lambda: endpoints() == {"10.0.0.1": True, "10.0.0.2": False})
    wait_for(lambda: budget() == (3, 1, 0))
    assert cluster.get(namespace, "services")[0]["spec"]["clusterIP"] == "None"


def test_every_option_installs_upgrades_and_uninstalls(cluster, tmp_path):
    cluster.create(operator_kind("ServiceMonitor"), operator_kind("PrometheusRule"))
    cluster.kubectl("wait", "crd", "--all", "--for=condition=Established", "--timeout=120s")
    namespace, values = restricted_namespace(cluster, "everything"), tmp_path / "values.yaml"
    values.write_text(EVERYTHING)
    install(cluster, namespace, SECURE, f"--values={values}")

    def only(kind):
        (found,) = cluster.get(namespace, kind)
        return found

    template = only("deployments")["spec"]["template"]
    assert template["metadata"]["annotations"] == {"note": "a: b\n{{ c }} # d"}
    assert {
        *("--max_queued_jobs=2000000", "--poll_microseconds=0", "--lease_seconds=0.5"),
        *("--log_format=text", "--tls_client_ca=/etc/kernelwire/client-ca/ca.crt"),
    } <= set(template["spec"]["containers"][0]["args"])
    assert only("hpa")["spec"]["scaleTargetRef"]["name"] == only("deployments")["metadata"]["name"]

    monitor, service = only("servicemonitors")["spec"], only("services")
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["endpoints"][0]["port"] in [port["name"] for port in service["spec"]["ports"]]
    rules = tmp_path / "rules.json"
    rules.write_text(json.dumps(only("prometheusrules")["spec"]))
    run("promtool", "check", "rules", rules)
    for rule in json.loads(rules.read_text())["groups"][0]["rules"]:
        assert 'job="fleet-kernelwire", namespace="everything"' in rule["expr"]
    dashboard = json.loads(only("configmaps")["data"]["kernelwire.json"])
    assert dashboard == json.loads((CHART / "files/dashboard.json").read_text())

    cluster.helm(
        "upgrade", "fleet", CHART, "-n", namespace, "--reuse-values", "--set=drain.seconds=99"
    )
    assert only("deployments")["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] == 109
    cluster.helm("uninstall", "fleet", "-n", namespace)
    assert not cluster.get(namespace, "deployments,services,pdb,hpa,servicemonitors,configmaps")


def test_the_server_runs_as_its_pod_describes(cluster, tmp_path):
    """Does the kubelet's part: lays out the volumes, starts the server, probes it and stops it."""
    namespace, (grpc_port, metrics_port) = restricted_namespace(cluster, "run"), free_ports(2)
    cert, key, name = tmp_path / "crt", tmp_path / "key", "fleet-kernelwire.run.svc"
    run(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-out", cert, "-keyout", key),
        *("-subj", "/CN=kernelwire", "-addext", f"subjectAltName=DNS:{name}"),
    )
    secret = "create", "secret", "-n", namespace
    cluster.kubectl(*secret, "tls", "tls", f"--cert={cert}", f"--key={key}")
    cluster.kubectl(*secret, "generic", "tokens", f"--from-literal=tokens=physics {TOKEN}")
    ports = f"ports.grpc={grpc_port},ports.metrics={metrics_port}"
    install(cluster, namespace, SECURE, f"--set=device=cpu,flags.device_memory_mib=3072,{ports}")

    (pod,) = wait_for(lambda: cluster.get(namespace, "pods"))
    (container,) = pod["spec"]["containers"]
    assert "nvidia.com/gpu" not in container["resources"]["limits"]
    secrets = {each["metadata"]["name"]: each["data"] for each in cluster.get(namespace, "secrets")}
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    root = tmp_path / "root"
    for mount in container["volumeMounts"]:
        folder = root / mount["mountPath"].lstrip("/")
        folder.mkdir(parents=True)
        if source := volumes[mount["name"]].get("secret"):
            for file, data in secrets[source["secretName"]].items():
                (folder / file).write_bytes(base64.b64decode(data))
    flags = [
        flag.replace("=/", f"={root}/").replace("=0.0.0.0:", "=127.0.0.1:")
        for flag in container["args"]
    ]

    def probe(kind):
        request = container[f"{kind}Probe"]["httpGet"]
        (port,) = (p["containerPort"] for p in container["ports"] if p["name"] == request["port"])
        return http_get(f"http://127.0.0.1:{port}{request['path']}")[0]

    with daemon(tmp_path / "log", "kernelwire-server", *flags) as server:
        wait_for(lambda: server.poll() is not None or probe("readiness") == 200)
        assert probe("startup") == probe("liveness") == 200, (tmp_path / "log").read_text()
        address, trust = f"127.0.0.1:{grpc_port}", {"ca": cert, "server_name": name}
        with pytest.raises(kw.Unauthenticated):
            kw.connect(address, **trust).noop()
        with kw.connect(address, token=TOKEN, **trust) as gpu:
            assert gpu.info().device_memory_bytes == 3 << 30
            assert gpu.gather_reduce(np.eye(2, dtype=np.float32), [[0, 1, 1]]).tolist() == [[1, 2]]
            accepted = gpu.futures.sleep(3)
            wait_for(lambda: gpu.info().running_jobs == 1)
            server.terminate()
            wait_for(lambda: probe("readiness") != 200)
            assert accepted.result() >= 3
        assert server.wait(pod["spec"]["terminationGracePeriodSeconds"]) == 0


def test_the_manuals_commands_install_the_chart(cluster, tmp_path):
    issue(tmp_path, "server")
    (tmp_path / "deploy").symlink_to(CHART.parent)
    script = commands("deploying.md", "helm install")
    run("bash", "-e", "-c", script, cwd=tmp_path, env=cluster.environment)
    (deployment,) = cluster.get("science", "deployment")
    volumes = json.dumps(deployment["spec"]["template"]["spec"]["volumes"])
    assert deployment["spec"]["replicas"] == 4
    assert '"kernelwire-tls"' in volumes
    assert '"kernelwire-tokens"' in volumes
