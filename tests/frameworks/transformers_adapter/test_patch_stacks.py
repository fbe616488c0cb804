"""`patch` before and after the wrappers that trainers put around a model."""

import copy
import inspect
import pickle

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")

from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module

from fused_xent.transformers import patch, unpatch
from tiny_models import assert_fused_step, assert_same_step, batch, is_lazy, step, tiny

# The compiler looks at `.grad` after a graph break. It hides the warning, but not as an error.
pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")
either_order = pytest.mark.parametrize("first", ["patch", "wrapper"])


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def stacked(wrap, first, model):
    return wrap(patch(model)) if first == "patch" else patch(wrap(model))


def adapt(**settings):
    def wrap(model):
        torch.manual_seed(3)
        settings.setdefault("target_modules", ["q_proj"])
        config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", **settings)
        return peft.get_peft_model(model, config).train()

    return wrap


def offload_the_head(model):
    add_hook_to_module(model, AlignDevicesHook("cpu", io_same_device=True))
    model.lm_head.requires_grad_(False)
    add_hook_to_module(model.lm_head, AlignDevicesHook("cpu", offload=True, io_same_device=True))
    return model


def hook_the_head(model):
    model.lm_head.register_forward_pre_hook(lambda _, given: given[0].flip(1))
    model.lm_head.register_forward_hook(lambda *call: 2 * call[2])
    return model


def normalise_the_head(model):
    torch.nn.utils.parametrizations.weight_norm(model.lm_head)
    return model


WRAPPERS = {
    "LoRA elsewhere": adapt(),
    "LoRA on the head, with dropout": adapt(target_modules=["lm_head"], lora_dropout=0.5),
    "DoRA on the head": adapt(target_modules=["lm_head"], use_dora=True),
    "modules_to_save": adapt(modules_to_save=["lm_head"]),
    "trainable tokens": adapt(trainable_token_indices={"lm_head": [20, 30]}),
    "device_map": offload_the_head,
    "hooks": hook_the_head,
    "weight norm": normalise_the_head,
}


@either_order
@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers(name, first):
    want, model = step(WRAPPERS[name](tiny("llama"))), stacked(WRAPPERS[name], first, tiny("llama"))
    for _ in range(2):
        assert_fused_step(model, want)
    assert type(unpatch(model)(**batch()).logits) is torch.Tensor


@either_order
def test_compile(first):
    graphs = []

    def wrap(model):
        return torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)

    torch.compiler.reset()
    # The compiler has seen this class unpatched, and must not reuse that.
    want, model = step(wrap(tiny("gemma2"))), stacked(wrap, first, tiny("gemma2"))
    graphs.clear()
    assert_fused_step(model, want)
    count = len(graphs)
    assert max(len(graph.graph.nodes) for graph in graphs) > 50
    for _ in range(2):
        assert_fused_step(model, want)
    assert len(graphs) == count


def test_a_call_that_the_patch_leaves_alone_compiles_whole():
    model, tokens = patch(tiny("llama")), batch()["input_ids"]
    step(model)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(tokens).logits, model(tokens).logits)
    model.eval()
    torch.testing.assert_close(compiled(tokens).logits, model(tokens).logits)
    got, want = (call(tokens, labels=tokens) for call in (compiled, model))
    torch.testing.assert_close((got.loss, got.logits), (want.loss, want.logits))


def test_a_compiled_model_follows_its_mode_and_its_options():
    model, data = patch(tiny("llama")), batch()
    torch.compiler.reset()
    compiled = torch.compile(model.eval(), backend="eager")
    plain = compiled(**data).loss
    assert is_lazy(compiled.train()(**data).logits)
    patch(model.eval(), z_loss=0.1)
    assert compiled(**data).loss > plain + 0.1
    patch(model, eval_logits=False)
    assert is_lazy(compiled(**data).logits)


@either_order
def test_mixed_precision_and_a_copy_of_it(first):
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    want = step(accelerator.prepare(tiny("llama")))
    model = stacked(accelerator.prepare, first, tiny("llama"))
    assert inspect.signature(model.forward) == inspect.signature(tiny("llama").forward)
    clone = copy.deepcopy(model)
    assert_fused_step(model, want, 2e-2)
    model.zero_grad()
    model.lm_head.weight.data.zero_()
    assert_fused_step(clone, want, 2e-2)
    assert all(p.grad is None for p in model.parameters())
    assert_fused_step(accelerator.unwrap_model(clone, keep_fp32_wrapper=False), step(tiny("llama")))
    assert type(step(unpatch(model))[0].logits) is torch.Tensor


def test_a_copy_after_a_compiled_trainer_in_bfloat16(tmp_path):
    def train(model):
        settings = {"bf16": True, "torch_compile": True, "torch_compile_backend": "aot_eager"}
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            save_strategy="no",
            use_cpu=True,
            report_to=[],
            **settings,
        )
        data = batch(shape=(8, 9))
        rows = [{name: t[i] for name, t in data.items()} for i in range(8)]
        torch.compiler.reset()
        return transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss

    model = patch(tiny("llama"))
    assert train(model) == pytest.approx(train(tiny("llama")), rel=1e-2)
    want, clone = step(model), copy.deepcopy(model)
    model.lm_head.weight.data.zero_()
    assert_same_step(step(clone), want)


@pytest.mark.parametrize("way", ["unwrapped and pickled", "unhooked"])
def test_the_patch_outlasts_a_wrapper_that_is_taken_off(way):
    model, want = tiny("llama"), step(patch(tiny("llama"), z_loss=0.1))
    if way == "unhooked":
        patch(add_hook_to_module(model, AlignDevicesHook("cpu")), z_loss=0.1)
        remove_hook_from_module(model)
    else:
        accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
        model = accelerator.prepare(patch(model, z_loss=0.1))
        model = pickle.loads(pickle.dumps(accelerator.unwrap_model(model, keep_fp32_wrapper=False)))
    for _ in range(2):
        assert_fused_step(model, want)
