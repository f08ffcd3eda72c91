"""Queries the Prometheus that a test has started."""

import json
import math
from urllib.parse import urlencode

from commands import fetch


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
