"""Writes objects and their results to the folder that is its argument.

The folder format1 is from version 0.1 (commit af8a545), and format2 from 0.2 (6a74a1d).
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

from fused_xent.boosting import lightgbm_objective, xgboost_objective
from fused_xent.sklearn import SoftmaxRegression
from fused_xent.torch import CrossEntropyLoss, LinearCrossEntropyLoss
from fused_xent.transformers import patch


def store(name, stored, **arrays):
    path = Path(__file__).with_name(sys.argv[1]) / name
    path.with_suffix(".pickle").write_bytes(pickle.dumps(stored, protocol=4))
    np.savez_compressed(path.with_suffix(".npz"), **arrays)


rng = np.random.default_rng(0)
X, y = rng.normal(size=(12, 4)), np.arange(12) % 3
model = SoftmaxRegression(C=2.0, label_smoothing=0.1, batch_size=5).fit(X, y)
copy = pickle.loads(pickle.dumps(model))
results = {"probabilities": model.predict_proba(X), "next_coef": copy.partial_fit(X, y).coef_}
store("softmax_regression", model, X=X, y=y, **results)

for make in xgboost_objective, lightgbm_objective:
    objective = make(weight=[1.0, 2.0, 0.5], label_smoothing=0.1, z_loss=0.01)
    grad, hessian = objective(y, X[:, :3])
    store(make.__name__, objective, y=y, margins=X[:, :3], grad=grad, hessian=hessian)

torch.manual_seed(0)
options = {"ignore_index": 1, "label_smoothing": 0.1, "normalizer": 7.0, "temperature": 2.0}
options |= {"softcap": 5.0, "z_loss": 0.01, "weight": torch.arange(1.0, 5)}
for name, module in {
    "cross_entropy_loss": CrossEntropyLoss(axis=-1, **options),
    "linear_cross_entropy_loss": LinearCrossEntropyLoss(4, 4, bias=True, chunk_size=5, **options),
}.items():
    x = torch.tensor(X, dtype=torch.float32, requires_grad=True)
    loss = module(x, torch.tensor(y))
    grad = torch.autograd.grad(loss, x)[0]
    store(name, module, x=x.detach(), y=y, loss=loss.detach(), grad=grad)

sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, initializer_range=0.3)
model = patch(transformers.LlamaForCausalLM(config).train())
stored = pickle.loads(pickle.dumps(model))
tokens = torch.randint(11, (2, 6))
loss = model(tokens, labels=tokens).loss
grad = torch.autograd.grad(loss, model.lm_head.weight)[0]
store("patched_model", stored, tokens=tokens, loss=loss.detach(), grad=grad)
