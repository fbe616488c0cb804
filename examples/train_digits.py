"""Softmax regression, o = Wx + b, on scikit-learn's bundled 8 x 8 digits."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fused_xent

images, digits = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(
    (images / 16).astype(np.float32), digits, stratify=digits, random_state=0
)

W = np.zeros((10, 64), np.float32)
b = np.zeros(10, np.float32)
for step in range(1001):
    loss, grad = fused_xent.fused_softmax_xent(x @ W.T + b, y)
    W -= grad.T @ x
    b -= grad.sum(axis=0)
    if step % 200 == 0:
        print(f"step {step:4}  loss {loss:.4f}")

accuracy = np.mean((x_test @ W.T + b).argmax(axis=1) == y_test)
print(f"held-out accuracy: {accuracy:.1%}\n")
fused_xent.show_config()
