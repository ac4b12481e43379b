"""What the chart renders, for several values."""

import json
import subprocess

import pytest
import yaml

from chart import CHART, HelmError, container, pod, render

SETTINGS = {
    "default": [],
    "least": ["device=cpu", "replicas=1", "auth.enabled=false", "state.enabled=false"],
    "most": ["monitoring.enabled=true", "service.type=LoadBalancer", "runtimeClassName=nvidia"],
}


@pytest.fixture(scope="module", params=SETTINGS)
def objects(request):
    return render(*SETTINGS[request.param])


def of_kind(objects, *kinds):
    return [x for (kind, _), x in objects.items() if kind in kinds]


def selected(selector, candidates):
    return [x for x in candidates if selector.items() <= x["metadata"]["labels"].items()]


def test_haproxy_takes_the_config_with_no_warning(objects, tmp_path):
    (tmp_path / "config").write_text(objects["ConfigMap", "attnd-proxy"]["data"]["haproxy.cfg"])
    subprocess.run(["haproxy", "-c", "-dW", "-f", tmp_path / "config"], check=True)


def test_each_selector_finds_one_thing_with_the_ports_it_needs(objects):
    pods = [x["spec"]["template"] for x in of_kind(objects, "StatefulSet", "Deployment")]
    for budget in of_kind(objects, "PodDisruptionBudget"):
        assert len(selected(budget["spec"]["selector"]["matchLabels"], pods)) == 1
    for service in of_kind(objects, "Service"):
        (found,) = selected(service["spec"]["selector"], pods)
        ports = [x for port in found["spec"]["containers"][0]["ports"] for x in port.values()]
        assert all(x.get("targetPort", x["port"]) in ports for x in service["spec"]["ports"])
    for monitor in of_kind(objects, "ServiceMonitor"):
        (found,) = selected(monitor["spec"]["selector"]["matchLabels"], of_kind(objects, "Service"))
        assert monitor["spec"]["endpoints"][0]["port"] in [
            x["name"] for x in found["spec"]["ports"]
        ]


def test_each_mount_has_its_volume(objects):
    for workload in of_kind(objects, "StatefulSet", "Deployment"):
        volumes = [x["name"] for x in pod(workload).get("volumes", [])]
        volumes += [x["metadata"]["name"] for x in workload["spec"].get("volumeClaimTemplates", [])]
        assert [x["name"] for x in container(workload)["volumeMounts"] or []] == volumes


def test_a_server_has_one_gpu_and_time_to_save():
    servers = render("restartSeconds=900")["StatefulSet", "attnd"]
    assert container(servers)["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert {"--device=cuda", "--shutdown-grace=900s"} <= set(container(servers)["args"])
    assert pod(servers)["terminationGracePeriodSeconds"] > 900
    on_cpu = container(render("device=cpu")["StatefulSet", "attnd"])
    assert on_cpu["resources"]["limits"].keys() == {"memory"}


def test_a_server_without_a_volume_keeps_no_state():
    servers = render("state.enabled=false")["StatefulSet", "attnd"]
    assert "--state-dir=off" in container(servers)["args"]


def test_sessions_may_take_nine_tenths_of_the_volume_unless_a_flag_says():
    for value, size in [
        ("state.size=100Gi", "90GiB"),
        ("state.size=1.5T", "1.35TB"),
        ("flags.state-bytes=1GiB", "1GiB"),
    ]:
        arguments = container(render(value)["StatefulSet", "attnd"])["args"]
        assert [x for x in arguments if "state-bytes" in x] == [f"--state-bytes={size}"]


def test_a_large_count_is_passed_on_in_digits(tmp_path):
    (tmp_path / "values").write_text("flags: {max-sessions: 1000000, max-call-work: '1e15'}")
    arguments = container(render(values=tmp_path / "values")["StatefulSet", "attnd"])["args"]
    assert arguments[-2:] == ["--max-call-work=1e15", "--max-sessions=1000000"]


def test_the_proxy_knows_each_pod_by_its_name():
    objects = render("replicas=2", release="my.app")
    config = objects["ConfigMap", "my-app-attnd-proxy"]["data"]["haproxy.cfg"]
    service = objects["StatefulSet", "my-app-attnd"]["spec"]["serviceName"]
    assert objects["Service", service]["spec"]["clusterIP"] == "None"
    assert [line.split()[1:] for line in config.splitlines() if line.startswith("  server ")] == [
        [name, f"{name}.{service}.test.svc.cluster.local:8471"]
        for name in ("my-app-attnd-0", "my-app-attnd-1")
    ]


def test_the_alerts_and_the_dashboard_arrive_whole():
    objects = render("monitoring.enabled=true", "monitoring.labels.release=mine")
    rule, dashboard = objects["PrometheusRule", "attnd"], objects["ConfigMap", "attnd-dashboard"]
    assert rule["metadata"]["labels"]["release"] == "mine"
    assert rule["spec"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    shipped = json.loads((CHART / "files/dashboard.json").read_text())
    assert json.loads(dashboard["data"]["attnd.json"]) == shipped


def test_a_crash_is_alerted_and_a_rollout_is_not(tmp_path):
    monitor = render("monitoring.enabled=true")["ServiceMonitor", "attnd-server"]

    def start_time(name, uid, values):
        """The series of a pod, with the labels that the chart has Prometheus give it."""
        found = {"namespace": "test", "pod_name": name, "pod_uid": uid}
        found = {f"__meta_kubernetes_{key}": value for key, value in found.items()}
        labels = {"namespace": "test", "pod": name}  # The Prometheus Operator's own.
        for rule in monitor["spec"]["endpoints"][0]["relabelings"]:
            joined = rule.get("separator", ";").join(found[x] for x in rule.get("sourceLabels", []))
            labels[rule["targetLabel"]] = rule.get("replacement", joined)
        text = ", ".join(f'{key}="{value}"' for key, value in labels.items())
        return {"series": f"process_start_time_seconds{{{text}}}", "values": values}

    series = [
        start_time("crashed", "1", "7x15 900x4"),
        start_time("rolled", "2", "7x15 stale"),
        start_time("rolled", "3", "_x17 900x3"),
    ]
    firing = {
        "expr": 'count by (instance) (ALERTS{alertname="AttndRestarted"})',
        "eval_time": "20m",
    }
    firing["exp_samples"] = [{"labels": '{instance="test/crashed"}', "value": 1}]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    rules = [str(CHART / "files/alerts.yaml")]
    (tmp_path / "case.yaml").write_text(yaml.safe_dump({"rule_files": rules, "tests": [case]}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "case.yaml"], check=True)


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("image.repository=", "where you pushed"),
        ("replica=3", "replica"),
        ("replicas=0", "replicas"),
        ("device=auto", "device"),
        ("flags.pool_bytes=1GiB", "pool_bytes"),
        ("flags.state-dir=/tmp", "which the chart decides"),
    ],
)
def test_unfit_values_are_refused(setting, complaint):
    with pytest.raises(HelmError, match=complaint):
        render(setting)
