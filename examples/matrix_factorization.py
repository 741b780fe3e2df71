"""Learns vectors for users and items from made-up ratings, with NumPy's gradients.

gradwire launch --pservers=2 --trainers=2 -- python matrix_factorization.py
"""

import numpy as np

import gradwire

truth = np.random.default_rng(0).standard_normal((2, 200, 2))
tables = {name: gradwire.Table(4, uniform=0.1) for name in ("users", "items")}

with gradwire.Client({"mean": 0}, gradwire.Adagrad(lr=0.3), tables=tables) as client:
    random = np.random.default_rng(client.rank)
    for _ in range(300):
        users, items = random.integers(200, size=(2, 512))
        ratings = 3 + (truth[0, users] * truth[1, items]).sum(1)

        u, v = client.pull("users", users), client.pull("items", items)
        error = client.pull("mean") + (u * v).sum(1) - ratings
        slope = 2 * error[:, None] / len(error)
        client.push("users", slope * v, users)
        client.push("items", slope * u, items)
        client.push("mean", slope.sum())
        client.wait()
    print(f"mean squared error {np.mean(error**2):.3f}")
