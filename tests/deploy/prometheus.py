"""Starts a Prometheus, and queries it."""

import json
import math
from urllib.parse import urlencode

from commands import CHART, daemon, fetch

DASHBOARD = json.loads((CHART / "monitoring/dashboard.json").read_text())


def prometheus(folder, targets, rules):
    """`targets` gives the labels of each address."""
    static = [{"targets": [address], "labels": labels} for address, labels in targets.items()]
    config = {
        "global": dict.fromkeys(["scrape_interval", "evaluation_interval"], "1s"),
        "rule_files": ["rules.yaml"],
        "scrape_configs": [{"job_name": "static", "static_configs": static}],
    }
    (folder / "rules.yaml").write_text(json.dumps(rules))
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    return daemon(
        "prometheus",
        f"--config.file={folder / 'prometheus.yaml'}",
        f"--storage.tsdb.path={folder / 'data'}",
    )


def api(path, **parameters):
    status, text = fetch(f"http://127.0.0.1:9090/api/v1/{path}?{urlencode(parameters, True)}")
    if status == 503:
        raise ConnectionError("Prometheus is starting")
    assert status == 200, text
    return json.loads(text)["data"]


def query(expression):
    """The labels and value of each series whose value is a number."""
    series = [(s["metric"], float(s["value"][1])) for s in api("query", query=expression)["result"]]
    return [(labels, value) for labels, value in series if math.isfinite(value)]


def active_alerts():
    return {alert["labels"]["alertname"] for alert in api("alerts")["alerts"]}


def alerts_by_shard():
    labels = [alert["labels"] for alert in api("alerts")["alerts"]]
    return {(alert["alertname"], alert.get("shard")) for alert in labels}


def as_grafana_sends(expression):
    for variable in DASHBOARD["templating"]["list"]:
        expression = expression.replace(f"${variable['name']}", variable.get("allValue", ""))
    return expression.replace("$__rate_interval", "1m")
