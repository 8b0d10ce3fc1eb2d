"""Tests the alerts and dashboard in deploy/ with a real Prometheus that scrapes a busy daemon."""

import json
import re
import shutil
import subprocess
import urllib.parse
import urllib.request

import numpy as np
import pytest
import yaml

import kvkeep
from support.commands import run_command
from support.daemon.peers import start_peers
from support.paths import ROOT
from support.waiting import wait_until

pytestmark = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="needs Prometheus"
)

CONFIG = ROOT / "deploy/prometheus/prometheus.yml"
RULES = yaml.safe_load(CONFIG.with_name("alerts.yml").read_text())["groups"][0]["rules"]
RULE_TESTS = ROOT / "tests/packaging/alerts_test.yml"
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())
QUERIES = {
    f"{panel['title']} {target['refId']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
}


def fetch_url(address, path, **parameters):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}{path}?{urllib.parse.urlencode(parameters)}") as response:
        return response.read().decode()


def run_workload(pool, worker):
    """Causes prefix misses, hits and evictions, a page lease, and one step that is rejected."""
    rows = np.ones((33, 1, 16), np.float32)
    for prompt in range(8):
        for _ in range(2):
            seq = pool.admit([prompt] * 33, scope="s")
            count = 33 - seq.cached_tokens
            step = pool.step([(seq, count)])
            with worker.run(step):
                worker.append(0, rows[:count], rows[:count])
            step.commit()
            seq.read(0)
            seq.release()
    pool.release_pages(pool.allocate_pages(1))
    with pytest.raises(kvkeep.OutOfPages):
        pool.step([(pool.admit([9] * 999, scope="s"), 999)])


class Prometheus:
    def __init__(self, address, target):
        self.address = address
        self.target = target

    def call_api(self, path, **parameters):
        return json.loads(fetch_url(self.address, f"/api/v1/{path}", **parameters))["data"]

    def query_values(self, query):
        """Evaluates `query` after substituting the dashboard's variables, as Grafana does."""
        variables = {"__rate_interval": "1h", "__range": "1h", "pool": "llama"}
        variables["instance"] = self.target
        query = re.sub(r"\$(\w+)", lambda match: variables[match[1]], query)
        return [float(row["value"][1]) for row in self.call_api("query", query=query)["result"]]


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("prometheus")
    with start_peers() as pair, pair.receiver.connect() as client:
        shape = {"layers": 1, "kv_heads": 1, "head_dim": 16}
        tiers = {"host_size": "1MiB", "disk_dir": str(directory / "disk"), "disk_size": "16MiB"}
        pool = client.create_pool("llama", shape=shape, pages=8, dtype="fp32", **tiers)
        worker = pool.attach()

        config = yaml.safe_load(CONFIG.read_text())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config["rule_files"] = [str(CONFIG.with_name(name)) for name in config["rule_files"]]
        (job,) = config["scrape_configs"]
        job["static_configs"] = [{"targets": [client.status().metrics_address]}]
        (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
        with (directory / "log").open("w") as log:
            command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
            command += ["--web.listen-address=127.0.0.1:0"]
            process = subprocess.Popen(command, cwd=directory, stderr=log)
        try:
            wait_until(lambda: "ready to receive" in (directory / "log").read_text(), 60)
            listening = r'Listening on".* address=(\S+)'
            address = wait_until(lambda: re.search(listening, (directory / "log").read_text()))[1]
            server = Prometheus(address, client.status().metrics_address)
            # rate() needs two samples of each series, so the workload runs twice.
            for _ in range(2):
                run_workload(pool, worker)
                steps = [pool.stats().steps]
                wait_until(
                    lambda steps=steps: server.query_values("kvkeep_steps_total") == steps, 60
                )
            server.stats = pool.stats()
            yield server
        finally:
            process.kill()
            process.wait()


def test_promtool_accepts_configuration():
    run_command("promtool", "check", "config", CONFIG)


def test_each_alert_passes_its_rule_tests():
    run_command("promtool", "test", "rules", RULE_TESTS)
    assert set(re.findall(r"Kvkeep\w+", RULE_TESTS.read_text())) == {
        rule["alert"] for rule in RULES
    }


def test_promtool_accepts_metrics(prometheus):
    run_command("promtool", "check", "metrics", input=fetch_url(prometheus.target, "/metrics"))


def test_scraped_values_match_pool_stats(prometheus):
    stats = prometheus.stats
    assert stats.hit_tokens > 0
    assert prometheus.query_values("kvkeep_hit_tokens_total") == [stats.hit_tokens]
    assert prometheus.query_values("sum(kvkeep_pages)") == [stats.capacity]
    assert prometheus.query_values('kvkeep_refusals_total{reason="out_of_pages"}') == [2]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_alert_selects_existing_series_and_is_not_firing(rule, prometheus):
    selectors = re.findall(r"\b(?:up|kvkeep_\w+)(?:{.*?})?", rule["expr"])
    assert selectors
    for selector in selectors:
        assert prometheus.query_values(selector), selector
    (loaded,) = (
        loaded_rule
        for loaded_rule in prometheus.call_api("rules")["groups"][0]["rules"]
        if loaded_rule["name"] == rule["alert"]
    )
    assert loaded["health"] == "ok"
    assert loaded["state"] != "firing"


@pytest.mark.parametrize("name", QUERIES)
def test_dashboard_query_returns_data(name, prometheus):
    values = prometheus.query_values(QUERIES[name])
    assert np.isfinite(values).any()
    if name.startswith("Hit rate"):
        assert 0 < values[0] < 1


def test_dashboard_variables_have_values(prometheus):
    choices = {}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            selector, label = re.fullmatch(
                r"label_values\((.*), (\w+)\)", variable["query"]
            ).groups()
            match = {"match[]": selector.replace("$instance", ".*")}
            choices[variable["name"]] = prometheus.call_api(f"label/{label}/values", **match)
    assert choices == {"instance": [prometheus.target], "pool": ["llama"]}
