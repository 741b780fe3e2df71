"""Row-wise Adagrad and bf16 rows in the programs."""

import numpy as np
import pytest

from tests.processes.click_data import Saved, criteo_rows
from tests.processes.harness import read_events

DEEPFM = ["--model=deepfm", "--data=train.tsv", "--optimizer=adagrad", "--lr=0.01"]
ROWWISE, BF16 = "--table_optimizer=rowwise_adagrad", "--table_type=bf16"


@pytest.fixture(autouse=True)
def data(tmp_path):
    (tmp_path / "train.tsv").write_text("".join(criteo_rows(1000, seed=0)))


def alone(cluster, *flags):
    return cluster.start("gradwire-trainer", *DEEPFM, *flags)


def saved_bytes(cluster, name):
    return (cluster.folder / f"{name}.safetensors").read_bytes()


def saved_rows(cluster, name, table="embedding.C1"):
    return Saved(cluster.folder / f"{name}.safetensors").tensors[f"{table}.rows"]


def is_bf16(rows):
    return rows.dtype == np.float32 and not (rows.view(np.uint32) & 0xFFFF).any()


@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", "adam"])
def test_the_cluster_and_resuming_change_no_bit(cluster, optimizer):
    job = [f"--table_optimizer={optimizer}", BF16, "--slices=4", "--embedding_size=5"]
    job += ["--clip_norm=0.1", "--expire_after=6"]
    alone(cluster, *job, "--steps=15", "--save=whole.safetensors").expect(0)
    job += ["--checkpoint_dir=saved", "--save=resumed.safetensors"]
    cluster.launch(3, 2, *DEEPFM, *job, "--steps=5").expect(0)
    assert "resuming after step 5" in alone(cluster, *job, "--steps=9").expect(0).out
    last = cluster.launch(2, 3, *DEEPFM, *job, "--steps=15", "--replicas=2").expect(0)
    assert "resuming after step 9" in last.out
    export = ["gradwire", "export", "--checkpoint_dir=saved", "--save=exported.safetensors"]
    cluster.start(*export).expect(0)
    whole = saved_bytes(cluster, "whole")
    assert saved_bytes(cluster, "resumed") == whole == saved_bytes(cluster, "exported")
    assert is_bf16(saved_rows(cluster, "whole"))


def test_a_type_goes_by_name_and_rows_of_width_1_equal_adagrads(cluster):
    job = ["--steps=5", "--table_type=embedding=bf16,embedding.C2=float32"]
    alone(cluster, *job, "--save=plain.safetensors").expect(0)
    rowwise = ["--table_optimizer=linear=rowwise_adagrad", "--save=rowwise.safetensors"]
    alone(cluster, *job, *rowwise).expect(0)
    assert saved_bytes(cluster, "rowwise") == saved_bytes(cluster, "plain")
    tables = ["embedding.C1", "embedding.C2", "linear.C1"]
    assert [is_bf16(saved_rows(cluster, "plain", name)) for name in tables] == [True, False, False]


def test_at_width_64_a_row_takes_under_a_third(cluster, tmp_path):
    ids = np.arange(100_000).reshape(-1, 50)
    lines = [f"{i % 2} {' '.join(f'{k}:1' for k in row)}\n" for i, row in enumerate(ids)]
    (tmp_path / "rows.svm").write_text("".join(lines))

    def table_bytes(*flags):
        job = ["--data=rows.svm", "--embedding_size=64", "--metrics=m.jsonl"]
        cluster.launch(1, 1, *DEEPFM, *job, *flags).expect(0)
        tables = {event["name"]: event for event in read_events(tmp_path / "m.jsonl", "table")}
        assert tables["embedding.features"]["rows"] == [ids.size]
        return tables["embedding.features"]["bytes"][0]

    assert table_bytes(ROWWISE, BF16) < table_bytes() / 3


def test_a_checkpoints_rows_widen_freely_and_are_rounded_only_for_a_new_job(cluster):
    alone(cluster, BF16, "--checkpoint_dir=saved", "--steps=3", "--save=a.safetensors").expect(0)

    alone(cluster, "--checkpoint_dir=saved", "--steps=6", "--save=wide.safetensors").expect(0)
    assert is_bf16(saved_rows(cluster, "a")) and not is_bf16(saved_rows(cluster, "wide"))

    refused = alone(cluster, BF16, "--checkpoint_dir=saved", "--steps=9")
    refused.expect(
        1, "would round the checkpoint's float32 rows of embedding.C1", "--continue_from"
    )
    job = [
        *DEEPFM,
        BF16,
        "--lr=0",
        "--steps=1",
        "--continue_from=saved",
        "--save=narrow.safetensors",
    ]
    cluster.launch(2, 1, *job).expect(0, "rounding the checkpoint's float32 rows")
    wide, narrow = (Saved(cluster.folder / f"{name}.safetensors") for name in ("wide", "narrow"))
    for key, row in wide.tables["embedding.C1"].items():
        np.testing.assert_allclose(narrow.tables["embedding.C1"][key], row, rtol=2**-8)
    assert is_bf16(saved_rows(cluster, "narrow"))


@pytest.mark.parametrize("flag", ["--checkpoint_dir=saved", "--continue_from=saved"])
def test_a_checkpoint_of_another_table_optimizer_is_refused(cluster, flag):
    alone(cluster, ROWWISE, "--checkpoint_dir=saved", "--steps=2").expect(0)
    alone(cluster, flag).expect(1, "another model or optimizer", "rowwise_adagrad there")


def test_bad_flags_name_their_cause(cluster):
    alone(cluster, "--optimizer=rowwise_adagrad").expect(2, "only for tables", "--table_optimizer")
    alone(cluster, "--table_optimizer=rowwise").expect(2, "is unknown", "or rowwise_adagrad")
    alone(cluster, "--table_type=fp16").expect(2, "--table_type", "'fp16'", "float32 or bf16")
    alone(cluster, "--table_type=users=bf16").expect(1, "--table_type", "matches none")
