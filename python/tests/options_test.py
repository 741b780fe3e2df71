"""Job options reach scripts from the launcher, from variables and as keywords."""

import json

import pytest

import gradwire
from tests.processes.harness import ROOT

# Each script makes a few megabytes of rows.
CLIENT = """
import gradwire
tables = {{"e": gradwire.Table(64)}}
with gradwire.Client({{}}, gradwire.SGD(1), tables=tables, {keywords}) as client:
    for ids in np.arange(20_000).reshape(4, -1):
        client.push("e", client.pull("e", ids), ids)
        client.wait()
    print("made", client.step_count, "steps")
"""
SCRIPT = """
import torch, gradwire.torch as gw
model = gw.Embedding("e", 64)
optimizer = gw.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1), model, {keywords})
for ids in torch.arange(20_000).reshape(4, -1):
    model(ids).mean().backward()
    optimizer.step()
print("made", optimizer.step_count, "steps")
"""
BOTH = pytest.mark.parametrize("source", [CLIENT, SCRIPT], ids=["client", "script"])


def launch(scripts, source, *flags, keywords="", trainers=1, command="launch", **env):
    script = scripts.write(source.format(keywords=keywords))
    return scripts.cluster.launch(
        1, trainers, *flags, "--", *script, command=command, env={**scripts.env, **env}
    )


@BOTH
def test_table_memory_comes_from_the_launcher_or_a_keyword(torch_scripts, source):
    launch(torch_scripts, source, "--table_memory=1MB").expect(1, "outgrown", "--table_memory")
    launch(torch_scripts, source, keywords="table_memory=2**20").expect(1, "outgrown")
    job = launch(torch_scripts, source, "--table_memory=1MB", keywords="table_memory='1GB'")
    assert "made 4 steps" in job.expect(0).out


def test_variables_serve_with_no_launcher(scripts, cluster):
    env = {**scripts.env, "GRADWIRE_TABLE_MEMORY": "1MB"}
    command = scripts.write(CLIENT.format(keywords="table_memory=None"))
    cluster.start(*command, env=env).expect(1, "outgrown")
    job = ["gradwire-trainer", "--model=deepfm", "--data=synthetic", "--steps=20"]
    cluster.start(*job, env={"GRADWIRE_TABLE_MEMORY": "1KB"}).expect(1, "outgrown")
    cluster.start(*job, "--table_memory=1GB", env={"GRADWIRE_TABLE_MEMORY": "1KB"}).expect(0)


@pytest.mark.parametrize(
    ("name", "values"),
    [("table_memory", ["1GB", "2GB"]), ("placement", ["hash", None]), ("mode", ["async", "sync"])],
)
def test_trainers_that_differ_are_refused_by_name(scripts, name, values):
    keywords = f"{name}={values}[int(os.environ['RANK'])]"
    launch(scripts, CLIENT, keywords=keywords, trainers=2).expect(1, f"--{name} is ")


def test_the_launchers_mode_reaches_the_optimizer(torch_scripts):
    # Only in a relaxed mode does a trainer count just its own steps.
    source = SCRIPT.replace("reshape(4, -1)", "reshape(4, -1)[: 2 + 2 * optimizer.rank]")
    source = source.replace("print(", "optimizer.join()\nprint(")
    assert "made 2 steps" in launch(torch_scripts, source, "--mode=async", trainers=2).expect(0).out
    assert "made 2 steps" not in launch(torch_scripts, source, trainers=2).expect(0).out


def test_a_checkpoint_dir_as_a_keyword_serves_one_process_but_not_pservers(scripts):
    source = CLIENT.format(keywords="checkpoint_dir=__import__('pathlib').Path('saved')")
    assert "made 4 steps" in scripts.run(source).expect(0).out
    assert "made 8 steps" in scripts.run(source).expect(0).out
    launch(scripts, CLIENT, keywords="checkpoint_dir='other'").expect(
        1, "--checkpoint_dir is set on the trainer but not on the pserver"
    )


def test_compare_keeps_its_runs_comparable(torch_scripts, tmp_path):
    def compare(*flags, **more):
        return launch(torch_scripts, SCRIPT, *flags, trainers=2, command="compare", **more)

    compare(keywords="checkpoint_dir='saved'", GRADWIRE_CONTINUE_FROM="lost").expect(0)
    assert not (tmp_path / "saved").exists()
    compare("--table_memory=1MB").expect(1, "outgrown")
    compare(GRADWIRE_MODE="async").expect(2, "only --mode=sync equals a local run")


def test_a_manifest_passes_options_to_a_script(scripts, tmp_path):
    flags = ["--image=registry.invalid/gradwire", "--table_memory=1GB"]
    job = launch(scripts, CLIENT, *flags, command="manifest", XDG_STATE_HOME=str(tmp_path))
    variable = {"name": "GRADWIRE_TABLE_MEMORY", "value": "1GB"}
    assert json.dumps(variable) in json.dumps(json.loads(job.expect(0).out))


def test_the_launcher_names_what_it_cannot_pass_on(scripts):
    launch(scripts, CLIENT, "--seed=1").expect(2, "--seed is a job flag")
    launch(scripts, CLIENT, "--table_memory=lots").expect(2, "--table_memory needs")
    launch(scripts, CLIENT, GRADWIRE_PLACEMENT="far").expect(2, "GRADWIRE_PLACEMENT=far is not")


def test_the_cpp_client_reads_the_variables(cluster):
    program = ROOT / "examples/own_model/fit_line"
    cluster.launch(1, 1, "--mode=ssp", "--staleness=2", "--placement=hash", "--", program).expect(0)
    cluster.start(program, env={"GRADWIRE_TABLE_MEMORY": "x"}).expect(1, "GRADWIRE_TABLE_MEMORY")


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"table_memroy": None}, TypeError, "'table_memroy'; .* table_memory"),
        ({"batch_size": 4}, TypeError, "'batch_size'"),
        ({"table_memory": "lots"}, ValueError, "table_memory needs .* not 'lots'"),
        ({"mode": "fast"}, ValueError, "mode=fast is not supported"),
        ({"block_bytes": 0.5}, ValueError, "block_bytes needs a whole number"),
        ({"staleness": 2}, ValueError, "staleness is for --mode=ssp"),
        ({"trace": False}, ValueError, "trace cannot be False"),
        ({"trace": object()}, ValueError, "trace cannot be <object"),
    ],
)
def test_a_bad_keyword_names_its_cause(keywords, error, message):
    with pytest.raises(error, match=message):
        gradwire.Client({"w": [0]}, gradwire.SGD(1), **keywords)


def test_a_bad_variable_names_itself_unless_a_keyword_beats_it(monkeypatch):
    monkeypatch.setenv("GRADWIRE_BLOCK_BYTES", "2")
    with pytest.raises(ValueError, match="variable GRADWIRE_BLOCK_BYTES must be at least 4"):
        gradwire.Client({"w": [0]}, gradwire.SGD(1))
    with gradwire.Client({"w": [3]}, gradwire.SGD(1), block_bytes=4, seed=-1) as client:
        assert client.pull("w") == 3
