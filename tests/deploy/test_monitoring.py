"""A real Prometheus, with the shipped config and alerts, scrapes the servers and the proxy.

On a busy machine a scrape may time out, which hides its series until the next. So each check waits.
"""

import json
import re
import urllib.parse
from functools import partial

import pytest
import yaml

from chart import CHART
from cluster import REPLICAS, background, fetch, free_ports, wait_for
from servers import ROOT
from streams import DENSE, WIDE, qkv

DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
(ALERTS,) = [
    x["rules"] for x in yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"]
]


@pytest.fixture(scope="module")
def query(cluster):
    """Gives the series that an expression has now."""
    config = yaml.safe_load((ROOT / "deploy/compose/prometheus.yaml").read_text())
    config["global"]["scrape_interval"] = "1s"
    config["rule_files"] = [str(CHART / "files" / name) for name in config["rule_files"]]
    (servers,) = config["scrape_configs"]
    servers["static_configs"] = [{"targets": [cluster.metrics_address(x) for x in REPLICAS]}]
    proxy = {"job_name": "attnd-proxy", "static_configs": [{"targets": [cluster.proxy_metrics]}]}
    config["scrape_configs"].append(proxy)
    (cluster.folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_ports(1)[0]}"

    def query(expression):
        parameters = urllib.parse.urlencode({"query": expression})
        return json.loads(fetch(f"http://{address}/api/v1/query?{parameters}"))["data"]["result"]

    flags = [f"--config.file={cluster.folder}/prometheus.yaml", f"--web.listen-address={address}"]
    flags += [f"--storage.tsdb.path={cluster.folder}/samples", "--log.level=warn"]
    with background("prometheus", *flags), cluster.connect() as client:
        wait_for(lambda: len(query("up == 1")) == len(REPLICAS) + 1, "a scrape of each target")
        client.create_session([WIDE]).step(0, *qkv(1))
        for _ in REPLICAS:
            client.forward(DENSE, *qkv(1))
        served = 'rate(attnd_stage_seconds_count{stage="total"}[5m]) > 0'
        wait_for(lambda: len(query(served)) == len(REPLICAS), "a scrape of the calls")
        wait_for(lambda: query("attnd_sessions > 0"), "a scrape of the session")
        yield query


def test_every_query_of_the_dashboard_returns_numbers(query):
    (variable,) = [x for x in DASHBOARD["templating"]["list"] if x["type"] == "query"]
    metric, label = re.fullmatch(r"label_values\((.*), (.*)\)", variable["query"]).groups()
    servers = wait_for(lambda: len(found := query(metric)) == len(REPLICAS) and found, metric)
    for choice in (variable["allValue"], servers[0]["metric"][label]):
        for template in QUERIES:
            expression = template.replace("$instance", choice).replace("$__rate_interval", "5m")
            found = wait_for(partial(query, expression), f"a result for {expression}")
            assert all(float(series["value"][1]) >= 0 for series in found), expression  # Not NaN.


@pytest.mark.parametrize("alert", ALERTS, ids=lambda alert: alert["alert"])
def test_each_alert_measures_something_and_is_quiet(query, alert):
    measure = re.fullmatch(r"(.*) (==|>) [\d.]+", alert["expr"])[1]
    wait_for(partial(query, f"count({measure}) unless count({alert['expr']})"), "a quiet measure")
