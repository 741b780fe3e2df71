"""`mlp` and `lenet` trained in float64 NumPy, with PyTorch's formulas and no code of Gradwire's."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# Each layer takes the weights and its input. It returns its output, and a function from the
# output's gradient to the input's, which also stores the weights' gradients.


def linear(name):
    def forward(weights, x):
        def backward(dy, gradients):
            gradients[f"{name}.weight"], gradients[f"{name}.bias"] = dy.T @ flat, dy.sum(0)
            return (dy @ weights[f"{name}.weight"]).reshape(x.shape)

        flat = x.reshape(len(x), -1)
        return flat @ weights[f"{name}.weight"].T + weights[f"{name}.bias"], backward

    return forward


def conv(name):
    def windows(x):
        return sliding_window_view(x, (5, 5), (2, 3))

    def forward(weights, x):
        def backward(dy, gradients):
            gradients[f"{name}.weight"] = np.einsum(
                "noyx,ncyxij->ocij", dy, windows(x), optimize=True
            )
            gradients[f"{name}.bias"] = dy.sum((0, 2, 3))
            padded = np.pad(dy, [(0, 0), (0, 0), (4, 4), (4, 4)])
            return np.einsum(
                "noyxij,ocij->ncyx", windows(padded), w[..., ::-1, ::-1], optimize=True
            )

        w = weights[f"{name}.weight"]
        y = np.einsum("ncyxij,ocij->noyx", windows(x), w, optimize=True)
        return y + weights[f"{name}.bias"][:, None, None], backward

    return forward


def relu(weights, x):
    return np.maximum(x, 0), lambda dy, gradients: dy * (x > 0)


def pool(weights, x):
    def spread(y):
        return y.repeat(2, 2).repeat(2, 3)

    n, c, h, w = x.shape
    y = x.reshape(n, c, h // 2, 2, w // 2, 2).max((3, 5))
    # Random data ties only at 0, where the ReLU before stops the gradient anyway.
    return y, lambda dy, gradients: spread(dy) * (x == spread(y))


MODELS = {
    "mlp": [linear("fc1"), relu, linear("fc2")],
    "lenet": [conv("conv1"), relu, pool, conv("conv2"), relu, pool, linear("fc")],
}


def evaluate(model, weights, x, labels):
    """Returns the mean loss, the accuracy and the gradients."""
    tape = []
    for layer in MODELS[model]:
        x, backward = layer(weights, x)
        tape.append(backward)
    probabilities = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    loss = -np.log(probabilities[np.arange(len(x)), labels]).mean()
    dy, gradients = (probabilities - np.eye(x.shape[1])[labels]) / len(x), {}
    for backward in reversed(tape):
        dy = backward(dy, gradients)
    return loss, (x.argmax(1) == labels).mean(), gradients


def train(model, weights, batches, lr, momentum=0, nesterov=False, weight_decay=0, clip_norm=0):
    """Returns each step's loss, and the final weights."""
    weights = {name: value.astype(np.float64) for name, value in weights.items()}
    velocities, losses = dict.fromkeys(weights, 0), []
    for x, labels in batches:
        loss, _, gradients = evaluate(model, weights, x, labels)
        losses.append(loss)
        norm = np.sqrt(sum((gradient**2).sum() for gradient in gradients.values()))
        scale = min(1, clip_norm / (norm + 1e-6)) if clip_norm else 1
        for name in weights:
            gradient = scale * gradients[name] + weight_decay * weights[name]
            velocities[name] = momentum * velocities[name] + gradient
            weights[name] -= lr * (
                gradient + momentum * velocities[name] if nesterov else velocities[name]
            )
    return losses, weights
