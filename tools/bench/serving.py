"""Measures `gradwire serve` beside a job that trains deepfm on a click log, as lines of JSON.

It gives what frequent checkpoints cost the job, how far the server is behind, and what `wrk` gets
from the server. Under `wrk` no request may fail, all answers of one step must be the same, and
those of a step in the middle must be the scores of `gradwire predict`.
"""

import argparse
import contextlib
import csv
import http.client
import io
import itertools
import json
import os
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from click_log import prepare_logs

INFER = "/v2/models/model/infer"
FRESH = ["--checkpoint_dir=live", "--checkpoint_interval=500ms"]
# A job has the machine for just under two intervals at a time, and so takes two checkpoints.
TURN_SECONDS = 0.99


def report(case: str, **figures: object) -> None:
    print(json.dumps({"case": case, **figures}), flush=True)


@contextlib.contextmanager
def stopped(pids: list[int]) -> Iterator[None]:
    def send(number: int) -> None:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    send(signal.SIGSTOP)
    try:
        yield
    finally:
        send(signal.SIGCONT)


class Bench:
    def __init__(self, gradwire: str, job: list[str], log: Path, folder: Path) -> None:
        self.gradwire, self.job, self.log, self.folder = gradwire, job, log, folder

    @contextlib.contextmanager
    def start(self, *arguments: str) -> Iterator[subprocess.Popen[bytes]]:
        with (
            (self.folder / f"{arguments[0]}.log").open("w") as log,
            subprocess.Popen(
                [self.gradwire, *arguments], cwd=self.folder, stdout=log, stderr=log
            ) as process,
        ):
            try:
                yield process
            finally:
                process.terminate()

    def check(self, process: subprocess.Popen[bytes]) -> None:
        if process.poll():
            raise SystemExit("".join(path.read_text() for path in self.folder.glob("*.log")))

    @contextlib.contextmanager
    def serve(self, source: str) -> Iterator[tuple[str, int]]:
        """Yields the server's address and its process id."""
        ready = self.folder / "address"
        with self.start("serve", source, "--listen=127.0.0.1:0", "--ready_file=address") as server:
            while not ready.exists():
                self.check(server)
                time.sleep(0.01)
            yield ready.read_text().strip(), server.pid

    def train(self, *flags: str) -> None:
        with self.start(*self.job, *flags) as job:
            job.wait()
            self.check(job)

    def train_in_turns(self, *flags: str, served: bool = False) -> Iterator[None]:
        """Runs a job for one turn at a time, and keeps all its processes stopped between turns."""
        with contextlib.ExitStack() as stack:
            pids = [stack.enter_context(self.serve(FRESH[0]))[1]] if served else []
            flags += ("--metrics=metrics", "--run_dir=run")
            job = stack.enter_context(self.start(*self.job, *flags))
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    job.wait(TURN_SECONDS)
                    return self.check(job)
                own = [int(path.read_text()) for path in self.folder.glob("run/*.pid")]
                with stopped([job.pid, *own, *pids]):
                    since = time.monotonic()
                    yield
                    # The step that spans a stop is known by its length.
                    time.sleep(max(0, since + TURN_SECONDS - time.monotonic()))

    def mean_step_ms(self) -> float:
        """Leaves out the steps during which the job was stopped."""
        events = map(json.loads, (self.folder / "metrics").read_text().splitlines())
        seconds = [event["seconds"] for event in events if event["event"] == "step"][20:]
        return 1e3 * statistics.fmean(each for each in seconds if each < TURN_SECONDS)

    def request(self, rows: int) -> bytes:
        """The log's first rows, which it also leaves in rows.csv."""
        with self.log.open() as file:
            text = "".join(itertools.islice(file, rows + 1))
        (self.folder / "rows.csv").write_text(text)
        columns = zip(*csv.reader(io.StringIO(text)), strict=True)
        inputs = [
            {"name": name, "datatype": "BYTES", "shape": [rows], "data": cells}
            for name, *cells in columns
        ]
        return json.dumps({"inputs": inputs, "outputs": [{"name": "probability"}]}).encode()

    def follow(self, steps: int) -> list[float]:
        """Returns the age of the answers' steps, 20 times a second."""
        body, ages = self.request(1), []
        # When each step was first seen to be done, which is up to 10 ms late.
        done: list[float] = []
        (self.folder / "metrics").write_text("")
        with (
            self.serve(FRESH[0]) as (address, _),
            self.start(*self.job, *FRESH, "--metrics=metrics", f"--steps={steps}") as job,
            (self.folder / "metrics").open("rb") as metrics,
        ):
            connection = http.client.HTTPConnection(address)
            for tick in itertools.count():
                done += [time.monotonic()] * metrics.read().count(b"\n")
                if len(done) >= steps or job.poll() is not None:
                    break
                if tick % 5 == 0:
                    connection.request("POST", INFER, body)
                    step = int(json.load(connection.getresponse()).get("model_version", 0))
                    if 0 < step <= len(done):
                        ages.append(time.monotonic() - done[step - 1])
                time.sleep(0.01)
            job.wait()
            self.check(job)
        return ages

    def load(self, address: str, rows: int, seconds: int) -> dict[str, Any]:
        (self.folder / "request.json").write_bytes(self.request(rows))
        script = Path(__file__).with_name("serving.lua").resolve()
        command = ["wrk", "-t1", "-c8", f"-d{seconds}s", f"-s{script}", f"http://{address}{INFER}"]
        out = subprocess.run(command, cwd=self.folder, capture_output=True, check=True).stdout
        figures: dict[str, Any] = json.loads(out[out.index(b"{") :])
        if figures["failed"] or figures["mixed"]:
            raise SystemExit(f"{figures['failed']} failed, and {figures['mixed']} mixed two steps")
        return figures

    def load_while_training(self, rows: int, seconds: int) -> dict[str, Any]:
        with (
            self.serve(FRESH[0]) as (address, _),
            self.start(*self.job, *FRESH, "--epochs=1000") as job,
        ):
            while "loaded" not in (self.folder / "serve.log").read_text():
                self.check(job)
                time.sleep(0.1)
            return self.load(address, rows, seconds)

    def compare_with_predict(self, answer: dict[str, Any]) -> None:
        self.train(f"--steps={answer['model_version']}", "--save=model.safetensors")
        flags = ["--model=model.safetensors", "--data=rows.csv", "--probabilities", "--device=cpu"]
        with self.start("predict", *flags, "--threads=1", "--output=scores.npy") as predict:
            predict.wait()
            self.check(predict)
        served = np.array(answer["outputs"][0]["data"], np.float32)
        np.testing.assert_array_equal(served, np.load(self.folder / "scores.npy")[:, 0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the launcher.")
    parser.add_argument("--gradwire", default="dist/bin/gradwire", help="the program to run")
    parser.add_argument("--folder", type=Path, default="dist/click_log", help="for the data")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=10, help="of each run of wrk")
    args, flags = parser.parse_known_args()
    log = prepare_logs(args.folder)[0].resolve()
    job = ["launch", "--pservers=1", "--trainers=1", "--model=deepfm", f"--data={log}"]
    job += ["--format=csv", "--batch_size=512", "--device=cpu", "--threads=1", *flags]

    @contextlib.contextmanager
    def fresh() -> Iterator[Bench]:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            yield Bench(os.path.abspath(args.gradwire), job, log, Path(folder).resolve())

    steps = f"--steps={args.steps}"
    for _ in range(args.rounds):
        # The machine's speed drifts by more than the difference, so the three jobs take turns.
        with fresh() as plain, fresh() as saving, fresh() as followed:
            jobs = [plain.train_in_turns(steps), saving.train_in_turns(steps, *FRESH)]
            for _ in itertools.zip_longest(
                *jobs, followed.train_in_turns(steps, *FRESH, served=True)
            ):
                pass
            report(
                "checkpoints every 500 ms",
                plain_step_ms=round(plain.mean_step_ms(), 2),
                speed=round(plain.mean_step_ms() / saving.mean_step_ms(), 3),
                speed_beside_a_server=round(plain.mean_step_ms() / followed.mean_step_ms(), 3),
            )
        with fresh() as bench:
            ages = np.percentile(bench.follow(args.steps), [50, 99, 100]).round(2).tolist()
        report("age of the answers", median_s=ages[0], p99_s=ages[1], greatest_s=ages[2])
    for rows in (1, 100) if args.seconds else ():
        with fresh() as bench:
            figures = bench.load_while_training(rows, args.seconds)
            answers = sorted(figures.pop("answers"), key=lambda each: int(each["model_version"]))
            bench.compare_with_predict(answers[len(answers) // 2])
            report("wrk while the job trains", rows=rows, steps_seen=len(answers), **figures)
            with bench.serve("--model=model.safetensors") as (address, _):
                figures = bench.load(address, rows, args.seconds)
            del figures["answers"]
            report("wrk on a saved model", rows=rows, **figures)


if __name__ == "__main__":
    main()
