"""The helpers that carry Python objects and dicts."""

import numpy as np
import pytest

from gradwire import InvalidCallError, dist


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_objects_of_different_sizes(size):
    def made_by(rank):
        return {"rank": rank, "text": "x" * (200_000 * rank)}

    @dist.launcher(size)
    def worker():
        rank, last = dist.get_rank(), size - 1
        objects = [made_by(rank), None, rank]
        dist.broadcast_object_list(objects, src=last)
        np.random.seed(rank)
        gathered = dist.gather_object(made_by(rank), dst=last)
        return objects, dist.all_gather_object(made_by(rank)), gathered, dist.sync_random_seed()

    everyone = [made_by(rank) for rank in range(size)]
    seed = np.random.RandomState(0).randint(2**31)
    for rank, outcome in enumerate(worker()):
        gathered = everyone if rank == size - 1 else None
        assert outcome == ([everyone[-1], None, size - 1], everyone, gathered, seed)


def test_a_dict_of_mixed_types_keeps_each():
    @dist.launcher(3)
    def worker():
        import torch

        rank = dist.get_rank()
        items = [
            ("count", np.array([2**53 + 1, rank])),
            ("loss", torch.tensor(rank / 2, requires_grad=True)),
            ("matrix", np.full((2, 3), rank, np.float32).T),
            ("none", np.zeros(0, np.int8)),
        ]
        data = dict(items[::-1] if rank else items)
        dist.all_reduce_dict(data)
        dist.all_reduce_dict({})
        with pytest.raises(InvalidCallError, match=r"\{'a': float64 \[1\]\}.*rank 2.*\{'b': "):
            dist.all_reduce_dict({"b" if rank == 2 else "a": np.zeros(1)})
        return {key: (str(value.dtype), value.tolist()) for key, value in data.items()}

    expected = {
        "count": ("int64", [3 * (2**53 + 1), 3]),
        "loss": ("torch.float32", 1.5),
        "matrix": ("float32", [[3, 3]] * 3),
        "none": ("int8", []),
    }
    assert worker() == [expected] * 3


def test_collected_results_come_back_once_and_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "given").mkdir()

    @dist.launcher(4)
    def worker():
        rank, collected = dist.get_rank(), []
        for results in ([*range(12), None], ["a", "b"], []):
            # A distributed sampler repeats rows to give every rank equally many, or else does not.
            padded = (results * 4)[: -(-len(results) // 4) * 4]
            collected.append(dist.collect_results(padded[rank::4], len(results), tmpdir="given"))
            collected.append(dist.collect_results(results[rank::4], len(results), "gpu"))
        return collected

    first, *others = worker()
    assert first == [[*range(12), None]] * 2 + [["a", "b"]] * 2 + [[]] * 2
    assert others == [[None] * 6] * 3
    assert not list(tmp_path.iterdir())
