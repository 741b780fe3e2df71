"""A `gradwire serve` process, and plain HTTP requests to it."""

import contextlib
import http.client
import json
import socket

import numpy as np
import pandas as pd
from prometheus_client.parser import text_string_to_metric_families

from tests.processes.harness import PATIENCE, wait_until

INFER = "/v2/models/model/infer"


def tensor(name, datatype, data):
    return {"name": name, "datatype": datatype, "shape": list(np.shape(data)), "data": data}


def texts_of(path):
    """A CSV file's columns, each as the text of its cells."""
    return pd.read_csv(path, dtype=str, keep_default_na=False).to_dict("list")


def request_of(path):
    return {"inputs": [tensor(name, "BYTES", cells) for name, cells in texts_of(path).items()]}


def outputs_of(answer):
    return {
        each["name"]: np.array(each["data"], np.float32).reshape(each["shape"])
        for each in answer["outputs"]
    }


class Server:
    def __init__(self, cluster, *flags):
        self.address = cluster.closed_port()
        self.process = cluster.start("gradwire", "serve", f"--listen={self.address}", *flags)
        self.process.await_output("serving ")

    def connect(self):
        return http.client.HTTPConnection(self.address, timeout=PATIENCE)

    def socket(self):
        host, port = self.address.split(":")
        return socket.create_connection((host, int(port)), PATIENCE)

    def call(self, path, body=None, headers=None):
        """Returns the status and the response's text. A body makes it a POST."""
        with contextlib.closing(self.connect()) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, data, headers or {})
            response = connection.getresponse()
            return response.status, response.read().decode()

    def infer(self, request):
        """Returns the step and the outputs by name."""
        status, text = self.call(INFER, request)
        assert status == 200, text
        answer = json.loads(text)
        return int(answer["model_version"]), outputs_of(answer)

    def metric(self, name, **labels):
        for family in text_string_to_metric_families(self.call("/metrics")[1]):
            for sample in family.samples:
                if (sample.name, sample.labels) == (f"gradwire_serve_{name}", labels):
                    return sample.value
        return None

    def await_step(self, step):
        wait_until(lambda: self.metric("step") == step, f"the server to reach step {step}")
