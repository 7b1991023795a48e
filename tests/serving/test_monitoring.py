"""A real Prometheus scrapes the replicas, and runs every query of deploy/monitoring."""

import json
import re
from urllib.parse import urlencode

import pytest
import yaml
from clients import PROTOCOLS, Client
from fleet import Fleet
from processes import DEPLOY, ROOT, fetch, fetch_json, free_ports, program, run

MONITORING = DEPLOY / "monitoring"
ALERTS = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
ALERT_CASES = ROOT / "tests" / "serving" / "alerts.yaml"


class Prometheus:
    """Runs Prometheus with the configuration in deploy/, changed only in its targets and intervals."""

    def __init__(self, launcher):
        prometheus = program("prometheus")
        self.fleet = Fleet(launcher)
        self.address = f"127.0.0.1:{free_ports(1)[0]}"
        config = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config["rule_files"] = [str(MONITORING / file) for file in config["rule_files"]]
        config["scrape_configs"][0]["static_configs"] = [
            {"targets": [replica.http], "labels": {"namespace": "test", "pod": f"pod-{number}"}}
            for number, replica in enumerate(self.fleet.replicas)
        ]
        file = launcher.folder / "prometheus.yaml"
        data = launcher.folder / "data"
        file.write_text(yaml.dump(config))
        options = f"--config.file={file}", f"--storage.tsdb.path={data}", f"--web.listen-address={self.address}"
        self.process = launcher.start(prometheus, *options)
        self.process.wait_until(lambda: fetch(self.address, "/-/ready").status == 200, "is ready")

    def api(self, path, **parameters):
        return fetch_json(self.address, f"/api/v1/{path}?{urlencode(parameters)}")["data"]

    def query(self, expression):
        """Returns the values of a query that are not NaN."""
        results = self.api("query", query=expression)["result"]
        return [float(result["value"][1]) for result in results if result["value"][1] != "NaN"]

    def await_series(self, expression, count=1):
        def answered():
            self.send_requests()
            return len(self.query(expression)) >= count

        if len(self.query(expression)) < count:
            self.process.wait_until(answered, f"has {count} series for {expression}")

    def send_requests(self):
        for protocol in PROTOCOLS:
            with Client(protocol, self.fleet) as client:
                for model in self.fleet.models:
                    client.assert_answers(model)


@pytest.fixture(scope="module")
def prometheus(module_launcher):
    prometheus = Prometheus(module_launcher)
    prometheus.await_series("sum by (instance) (rate(vkserve_request_seconds_count[10m])) > 0", 3)
    return prometheus


def test_every_metric_that_is_named_exists(prometheus):
    text = (MONITORING / "dashboard.json").read_text() + "\n".join(alert["expr"] for alert in ALERTS)
    named = set(re.findall(r"\bvkserve_\w+", text))
    assert named and named <= set(prometheus.api("label/__name__/values"))


def test_every_label_value_that_is_named_exists(prometheus):
    text = "\n".join(alert["expr"] for alert in ALERTS)
    matchers = [(name, value) for name, values in re.findall(r'(\w+)=~?"([^"]+)"', text) for value in values.split("|")]
    assert matchers
    for name, value in matchers:
        assert value in prometheus.api(f"label/{name}/values")


def test_every_panel_has_data_and_the_labels_of_its_legend(prometheus):
    for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            expression = re.sub(r"\$(instance|model)", ".*", target["expr"].replace("$__rate_interval", "10m"))
            prometheus.await_series(expression)
            labels = prometheus.api("query", query=expression)["result"][0]["metric"]
            assert set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) <= labels.keys(), panel["title"]


def test_the_autoscalers_metric_has_a_value_for_each_pod(prometheus):
    [rule] = yaml.safe_load((MONITORING / "adapter.yaml").read_text())["rules"]["custom"]
    autoscaler = next(yaml.safe_load_all((DEPLOY / "kubernetes" / "scaling.yaml").read_text()))
    assert autoscaler["spec"]["metrics"][0]["pods"]["metric"]["name"] == rule["name"]["as"]
    series = prometheus.api("query", query=rule["seriesQuery"])["result"][0]["metric"]["__name__"]
    fields = {"Series": series, "GroupBy": "pod", "LabelMatchers": 'namespace="test"'}
    prometheus.await_series(re.sub(r"<<\.(\w+)>>", lambda field: fields[field[1]], rule["metricsQuery"]) + " > 0", 3)


def test_the_alerts_are_evaluated_and_notice_a_broken_model(prometheus):
    def rules():
        return prometheus.api("rules")["groups"][0]["rules"]

    prometheus.process.wait_until(
        lambda: [rule["health"] for rule in rules()] == ["ok"] * len(ALERTS), "has run each rule"
    )
    (prometheus.fleet.repository / "broken.onnx").write_text("<html>")
    assert fetch(prometheus.fleet.replicas[0].http, "/v2/repository/models/broken/load", "").status == 400
    prometheus.await_series('ALERTS{alertname="VkserveModelUnavailable",model="broken"}')


def test_the_metrics_follow_the_conventions_of_prometheus(prometheus):
    run(
        program("promtool"),
        "check",
        "metrics",
        input=fetch(prometheus.fleet.replicas[0].http, "/metrics").body.decode(),
    )


def test_each_alert_fires_on_its_fault_and_on_nothing_else(tmp_path):
    promtool = program("promtool")
    run(promtool, "check", "config", MONITORING / "prometheus.yaml")
    cases = yaml.safe_load(ALERT_CASES.read_text())
    healthy = cases.pop("healthy")
    assert cases.keys() == {alert["alert"] for alert in ALERTS}

    def test(firing, series):
        labelled = {key.replace("{", '{job="vkserve",instance="a",'): value for key, value in series.items()}
        samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": [{"series": key, "values": value} for key, value in labelled.items()],
            "promql_expr_test": [{"expr": query, "eval_time": "25m", "exp_samples": samples}],
        }

    tests = [test([], healthy)] + [test([name], healthy | fault) for name, fault in cases.items()]
    (tmp_path / "tests.yaml").write_text(yaml.dump({"rule_files": [str(MONITORING / "alerts.yaml")], "tests": tests}))
    run(promtool, "test", "rules", tmp_path / "tests.yaml")
