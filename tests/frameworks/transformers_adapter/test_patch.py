"""`patch` on each kind of model, and on what models do to their logits."""

import copy
import functools
import gc
import inspect
import pickle
import weakref

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fused_xent.torch import cross_entropy
from fused_xent.transformers import causal_lm_loss, patch, unpatch
from fused_xent.transformers._lazy import evaluation
from test_stored import each_format, load
from tiny_models import CLASSES, assert_fused_step, assert_same_step, batch, is_lazy, step, tiny


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(evaluation, "_CHUNK_BYTES", 5 * 4 * CLASSES)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True}),
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("phi", {}),
        ("cohere", {}),
        ("granite", {"logits_scaling": 8.0}),
        ("mixtral", {"output_router_logits": True}),
        ("bert", {"is_decoder": True}),
        ("t5", {}),
        ("bart", {}),
        ("t5gemma", {}),
    ],
)
@pytest.mark.parametrize("keywords", [{}, {"num_items_in_batch": 30, "return_dict": False}])
def test_a_plain_head_trains_alike_in_three_products(kind, changes, keywords, monkeypatch):
    monkeypatch.setattr(evaluation, "in_chunks", None)
    model = tiny(kind, **changes)
    want = step(model, **keywords)
    got = step(patch(model), **keywords)
    assert_same_step(got, want)
    assert is_lazy(got[0][2 if kind == "mixtral" else 1] if keywords else got[0].logits)


class Custom(torch.nn.Module):
    """A model that does `change` to its logits, and then takes their `loss`."""

    def __init__(self, change=lambda x: x, loss=F.cross_entropy):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = torch.nn.Embedding(CLASSES, 8), torch.nn.Linear(8, CLASSES)
        self.change, self.loss = change, loss

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, labels=None):
        logits = self.change(self.head(self.embedding(input_ids)))
        rows = logits.reshape(-1, logits.shape[-1])
        loss = self.loss(rows, labels.flatten()[: len(rows)].clamp(max=rows.shape[1] - 1))
        return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)


def edited_after_use(x):
    shift = torch.ones(CLASSES).cumsum(0) / 9
    result = x + shift
    shift.zero_()
    return result


@pytest.mark.parametrize(
    "change",
    [
        lambda x: 3 * torch.tanh((x * 0.5 + torch.arange(CLASSES) / 9) / 2).double() / 0.7,
        lambda x: x * -2,
        lambda x: (x + torch.arange(CLASSES).log()).tanh(),
        lambda x: torch.arange(CLASSES) / 9 - x,
        lambda x: x.tanh().tanh() - 1,
        lambda x: x * torch.arange(1.0, 10)[:, None] + x.sigmoid() * torch.tensor(2.0),
        lambda x: x[..., :-1, :40].contiguous(),
        lambda x: x[:, torch.arange(9) % 3 > 0][1],
        lambda x: x[torch.arange(18).view(2, 9) % 3 > 0].unsqueeze(0).clamp(min=-0.1),
        edited_after_use,
    ],
)
@pytest.mark.parametrize(
    "loss",
    [
        F.cross_entropy,
        functools.partial(F.cross_entropy, reduction="sum", label_smoothing=0.2),
        lambda x, y: F.cross_entropy(x, y, torch.arange(1, 1 + x.shape[1], dtype=x.dtype)),
        lambda x, y: F.cross_entropy(x, y, reduction="none").square().mean(),
        lambda x, y: cross_entropy(x, y, softcap=2.0, sample_weight=torch.arange(len(y)) % 3),
    ],
)
def test_steps_that_treat_each_row_by_itself_are_fused(change, loss):
    assert_fused_step(patch(Custom(change, loss)), step(Custom(change, loss)))


def edit_through_a_view(x):
    doubled, view = x * 2, x.view(18, CLASSES)
    x[..., 3] = -5
    view[:4] *= 3
    return view.view(2, 9, CLASSES) + doubled + x


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square()

    @staticmethod
    def backward(ctx, upstream):
        return 2 * ctx.saved_tensors[0] * upstream


def with_a_gradient_hook(x):
    x.register_hook(lambda grad: 3 * grad)
    return x


def first_used_without_grad(x):
    with torch.no_grad():
        x.argmax()
    return x


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (edit_through_a_view, "__setitem__"),
        (lambda x: x.div_(3), "div_"),
        (lambda x: x - x.mean(0), "mean"),
        (lambda x: torch.cat([x, x], -1), "cat"),
        (lambda x: x.view(2, 3, 150), "view"),
        (Squared.apply, "square"),
        (with_a_gradient_hook, "register_hook"),
        (first_used_without_grad, "argmax"),
    ],
)
def test_anything_else_computes_the_logits_with_one_warning(change, cause):
    model, want = patch(Custom(change)), step(Custom(change))
    with pytest.warns(RuntimeWarning, match=f"Custom holds its logits, because of {cause}"):
        step(model)
    got = step(model)
    assert_same_step(got, want)
    assert type(got[0].logits) is torch.Tensor
    assert_close(got[0].logits, want[0].logits)


def test_logits_that_a_hook_keeps_are_those_of_their_step():
    model, kept = patch(tiny("llama")), []
    want = step(tiny("llama"))
    model.lm_head.register_forward_hook(lambda *call: kept.append(call[2]))
    with pytest.warns(RuntimeWarning, match="keeping them"):
        assert_same_step(step(model), want)
    model.lm_head.weight.data.zero_()
    assert_close(kept[0] + 0, want[0].logits)


class Opaque(torch.nn.Linear):
    def forward(self, x):
        return torch.einsum("...h,ch->...c", x, self.weight)


@pytest.mark.filterwarnings("ignore:.* holds its logits")
@pytest.mark.parametrize("way", ["fused", "edited", "opaque head", "causal_lm_loss", "evaluated"])
def test_the_options_reach_the_loss_whichever_way_it_goes(way):
    model, options = tiny("llama"), {"label_smoothing": 0.3, "z_loss": 0.1}
    if way == "edited":
        model.lm_head.register_forward_hook(lambda *call: call[2].mul_(2))
    if way == "opaque head":
        model.lm_head = Opaque(16, CLASSES, bias=False)
    reference = copy.deepcopy(model.train(way != "evaluated"))
    reference.loss_function = functools.partial(causal_lm_loss, **options)
    if way == "causal_lm_loss":
        model.loss_function = causal_lm_loss
    assert_same_step(step(patch(model, **options)), step(reference))


def test_options_that_cannot_reach_the_loss_are_refused():
    def loss(x, y):
        return F.nll_loss(x.log_softmax(1), y)

    with pytest.raises(ValueError, match="z_loss cannot reach the loss of Custom"):
        step(patch(Custom(loss=loss), z_loss=0.1))
    with pytest.raises(ValueError, match="label_smoothing must be"):
        patch(Custom(), label_smoothing=2)
    with pytest.raises(TypeError, match="Transformers model"):
        patch(torch.nn.Linear(1, 1))


def test_evaluation_can_skip_the_logits_too():
    model = tiny("t5").eval()
    with torch.inference_mode():
        want = model(**batch())
        assert_close(patch(model)(**batch()).logits, want.logits)
        got = patch(model, eval_logits=False)(**batch())
    assert is_lazy(got.logits)
    assert_close(got.loss, want.loss)


def test_labels_by_position_and_a_direct_call_of_forward():
    want, model = step(Custom())[0].loss, patch(Custom())
    for got in model(*batch().values()), model.forward(**batch()):
        assert is_lazy(got.logits)
        assert_close(got.loss, want)


def test_labels_of_the_wrong_length():
    model, data = patch(tiny("llama")), batch()
    with pytest.raises(
        ValueError, match=r"labels must have one entry for each of the 18 .* got 16"
    ):
        model(data["input_ids"], labels=data["labels"][:, 1:])
    assert model(data["input_ids"]).logits.shape == (2, 9, CLASSES)


def test_all_else_still_works(tmp_path):
    stock = tiny("gemma2").eval()
    model, tokens = patch(patch(copy.deepcopy(stock))), torch.tensor([[5, 6, 7]])
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert_close(model.generate(tokens, max_new_tokens=4), stock.generate(tokens, max_new_tokens=4))
    assert_close(model(tokens, labels=tokens)[:2], stock(tokens, labels=tokens)[:2])
    assert model.train()(tokens).logits.shape == (1, 3, CLASSES)
    model.save_pretrained(tmp_path)
    assert_close(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), stock.state_dict()
    )
    model.resize_token_embeddings(60, mean_resizing=False)
    model.gradient_checkpointing_enable()
    assert is_lazy(step(model)[0].logits)


def test_copies_run_their_own_weights_and_keep_the_options():
    model = patch(tiny("llama"), z_loss=0.1)
    want = step(model)
    clones = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model.lm_head.weight.data.zero_()
    for clone in clones:
        assert_fused_step(clone, want)


@pytest.mark.filterwarnings("ignore:Calling .zero_grad")
def test_a_replica_of_data_parallel_runs_its_own_weights():
    model, other = patch(tiny("llama")), tiny("llama", initializer_range=0.1)
    replica = model._replicate_for_data_parallel()
    replica._modules = other._modules
    assert_fused_step(replica, step(copy.deepcopy(other)))


def test_del_frees_the_weights_at_once():
    model = patch(tiny("llama"))
    step(model)
    weight = weakref.ref(model.lm_head.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_unpatch_leaves_no_trace():
    model = patch(tiny("llama"), z_loss=0.1)
    step(model)
    assert b"fused_xent" not in pickle.dumps(unpatch(model))
    assert_close(step(model)[0].logits, step(tiny("llama"))[0].logits)


@each_format
def test_a_stored_model_can_be_patched_again_and_unpatched(folder):
    model, then = load(folder, "patched_model")
    data = dict.fromkeys(["input_ids", "labels"], torch.tensor(then["tokens"]))
    assert patch(model, z_loss=1.0)(**data).loss > then["loss"] + 1
    output = unpatch(model)(**data)
    assert type(output.logits) is torch.Tensor
    assert output.loss.item() == pytest.approx(then["loss"])


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight) * 1

    @staticmethod
    def backward(ctx, upstream):
        x, weight = ctx.saved_tensors
        return upstream @ weight, upstream.flatten(0, 1).T @ x.flatten(0, 1)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, upstream: -upstream)


def with_a_function_for_a_head():
    model = Custom()
    model.head.forward = lambda x: Product.apply(x, model.head.weight)
    return model


def checkpointed(what, reentrant):
    model = Custom()
    if what == "loss":
        model.loss = lambda x, y: checkpoint(F.cross_entropy, x * 2, y, use_reentrant=reentrant)
    else:
        inner = functools.partial(torch.nn.Linear.forward, model.head)
        model.head.forward = functools.partial(checkpoint, inner, use_reentrant=reentrant)
    return model


@pytest.mark.parametrize(
    "make",
    [
        with_a_function_for_a_head,
        lambda: Custom(Reversed.apply),
        *(functools.partial(checkpointed, w, r) for w in ("loss", "head") for r in (False, True)),
    ],
)
def test_custom_functions_and_checkpoints_keep_their_own_backward_pass(make):
    with pytest.warns(RuntimeWarning, match="holds its logits"):
        assert_same_step(step(patch(make())), step(make()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_options_are_refused_where_a_checkpoint_would_drop_them(reentrant):
    with pytest.raises(ValueError, match="outside any checkpoint"):
        step(patch(checkpointed("loss", reentrant), z_loss=0.1))


@pytest.mark.filterwarnings("ignore:.* holds its logits")
@pytest.mark.parametrize("change", [lambda x: x, lambda x: x[..., torch.arange(20)]])
def test_the_options_reach_no_other_loss(change):
    def loss(x, y, smoothing=0.0):
        own = F.cross_entropy(x, y, label_smoothing=smoothing)
        other = torch.arange(18.0 * CLASSES).view(18, -1).sin().to(x)
        return own + F.cross_entropy(other, y) + F.cross_entropy(x, other[:, : x.shape[1]].exp())

    want = step(Custom(change, functools.partial(loss, smoothing=0.3)))
    assert_same_step(step(patch(Custom(change, loss), label_smoothing=0.3)), want)


def test_a_second_call_of_the_head_does_not_hide_the_first():
    model = patch(Custom(lambda x: x.cumsum(0)[:1, :1].mean() + model.head(torch.ones(2, 9, 8))))
    with pytest.warns(RuntimeWarning, match="because of cumsum"):
        step(model)


def test_export():
    model, tokens = patch(tiny("llama")), batch()["input_ids"]
    step(model)
    program = torch.export.export(model.eval(), (tokens,), {"use_cache": False})
    assert_close(program.module()(tokens, use_cache=False).logits, model(tokens).logits)


def test_a_stored_model_that_lost_its_wrapper_runs_once_without_labels():
    model, then = load("format2", "patched_model")
    vars(model)["_fused_xent"].weight, calls = torch.ones(11), []
    model.lm_head.register_forward_hook(lambda *_: calls.append(None))
    del model.forward
    model(torch.tensor(then["tokens"]))
    assert len(calls) == 1
