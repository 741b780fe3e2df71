"""The real Prometheus and TensorBoard, set up as docs/monitoring.md has it."""

import json
import re
import signal
import sys
import urllib.request

import numpy as np

from tests.processes.harness import ENDLESS, MLP, ROOT, read_losses, wait_until


def get(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
            return json.load(response)
    except OSError:
        return None


def test_prometheus_scrapes_who_is_being_waited_for(cluster, servers, tmp_path):
    cluster.launch(2, 2, *ENDLESS, "--run_dir=run")
    cluster.await_step(1, "--run_dir=run")
    cluster.start("gradwire", "status", "--run_dir=run", "--prometheus=127.0.0.1:9464")
    manual = re.search("```yaml(.*?)```", (ROOT / "docs/monitoring.md").read_text(), re.S)[1]
    (tmp_path / "prometheus.yml").write_text(manual)
    cluster.start(servers / "prometheus", "--web.listen-address=127.0.0.1:9090")
    assert cluster.signal(tmp_path / "run/trainer-1.pid", signal.SIGSTOP)

    def query(text):
        answer = get(f"http://127.0.0.1:9090/api/v1/query?query={text}")
        return answer and answer["data"]["result"]

    [awaited] = wait_until(lambda: query("gradwire_trainer_awaited==1"), "a scrape")
    assert awaited["metric"]["trainer"] == "1"
    assert len(query("gradwire_pserver_received_bytes_total>0")) == 2


def test_tensorboard_shows_the_losses(cluster, tmp_path):
    cluster.launch(2, 2, *MLP, "--steps=20", "--tensorboard=board", "--metrics=metrics").expect(0)
    cluster.start(sys.executable, "-m", "tensorboard.main", "--logdir=board", "--host=127.0.0.1")
    url = "http://127.0.0.1:6006/data/plugin/scalars/scalars?run=.&tag=train/loss"
    wait_until(lambda: len(get(url) or []) == 20, "the points")
    shown = [value for _, _, value in get(url)]
    assert np.array_equal(np.float32(shown), np.float32(read_losses(tmp_path / "metrics")))
