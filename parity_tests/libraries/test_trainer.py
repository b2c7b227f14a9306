"""A Llama against transformers' own Trainer in bfloat16, peft's adapters, and accelerate's scheduler."""

from unittest import mock

import accelerate
import jax
import jax.numpy as jnp
import numpy as np
import optax
import peft
import pytest
import torch
import transformers
from flax import nnx
from safetensors.torch import load_file, save_file

from examples import flax_bert, resume_trainer
from jaxgrad import optim, parity, port
from parity_tests.helpers import assert_equal

pytestmark = [pytest.mark.usefixtures("float32"), pytest.mark.filterwarnings("ignore")]
CONFIG = transformers.LlamaConfig(
    vocab_size=96,
    hidden_size=48,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
)


def linear(inputs, outputs, rngs):
    return nnx.Linear(inputs, outputs, use_bias=False, dtype=jnp.bfloat16, rngs=rngs)


def rotated(x):
    size = x.shape[-1]
    angles = jnp.arange(x.shape[1])[:, None, None] * 10_000.0 ** -(jnp.arange(0, size, 2) / size)
    a, b = jnp.split(x, 2, -1)
    turned = [a * jnp.cos(angles) - b * jnp.sin(angles), b * jnp.cos(angles) + a * jnp.sin(angles)]
    return jnp.concatenate(turned, -1).astype(x.dtype)


class Layer(nnx.Module):
    def __init__(self, rngs):
        width, inner = CONFIG.hidden_size, CONFIG.intermediate_size
        widths = {"q_proj": width, "k_proj": width // 2, "v_proj": width // 2, "o_proj": width}
        self.self_attn = nnx.Dict({name: linear(width, size, rngs) for name, size in widths.items()})
        self.mlp = nnx.Dict(
            gate_proj=linear(width, inner, rngs),
            up_proj=linear(width, inner, rngs),
            down_proj=linear(inner, width, rngs),
        )
        self.input_layernorm = nnx.RMSNorm(width, rngs=rngs)
        self.post_attention_layernorm = nnx.RMSNorm(width, rngs=rngs)

    def __call__(self, x):
        h, attention = self.input_layernorm(x), self.self_attn
        q, k, v = (attention[f"{n}_proj"](h).reshape(*x.shape[:2], -1, CONFIG.head_dim) for n in "qkv")
        mixed = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + attention.o_proj(mixed.reshape(x.shape))
        h = self.post_attention_layernorm(x)
        return x + self.mlp.down_proj(jax.nn.silu(self.mlp.gate_proj(h)) * self.mlp.up_proj(h))


class Llama(nnx.Module):
    def __init__(self, rngs):
        self.embed_tokens = nnx.Embed(CONFIG.vocab_size, CONFIG.hidden_size, rngs=rngs)
        self.layers = nnx.List([Layer(rngs) for _ in range(CONFIG.num_hidden_layers)])
        self.norm = nnx.RMSNorm(CONFIG.hidden_size, rngs=rngs)
        self.lm_head = linear(CONFIG.hidden_size, CONFIG.vocab_size, rngs)

    def __call__(self, ids):
        x = self.embed_tokens(ids)
        for layer in self.layers:
            x = layer(x)
        return self.lm_head(self.norm(x)).astype(jnp.float32)


def step_for(is_mean_of_means):
    def loss(net, calls):
        sums, counts = [], []
        for _, batch in calls:
            labels = batch["labels"][:, 1:]
            losses = optax.softmax_cross_entropy_with_integer_labels(
                net(batch["input_ids"])[:, :-1], labels.clip(0)
            )
            sums.append(jnp.sum(losses, where=labels >= 0))
            counts.append(jnp.sum(labels >= 0))
        if is_mean_of_means:
            return jnp.mean(jnp.stack(sums) / jnp.stack(counts))
        return sum(sums) / sum(counts)

    return nnx.jit(lambda net, optimizer, calls: optimizer.update(net, nnx.grad(loss)(net, calls)))


def test_a_trainer_in_bfloat16_with_accumulation(tmp_path):
    ids = np.random.default_rng(0).integers(1, CONFIG.vocab_size, (16, 12))
    rows = [
        {"input_ids": row, "labels": np.where(np.arange(12) < 1 + i % 4, -100, row)}
        for i, row in enumerate(ids)
    ]

    def trainer():
        torch.manual_seed(0)
        arguments = transformers.TrainingArguments(
            str(tmp_path),
            bf16=True,
            use_cpu=True,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_steps=3,
            weight_decay=0.01,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        return transformers.Trainer(transformers.LlamaForCausalLM(CONFIG), arguments, train_dataset=rows)

    seen, unseen = trainer(), trainer()
    mapping = port.match(seen.model, Llama(nnx.Rngs(0)), {"model": ""})
    seen.create_optimizer_and_scheduler(3)
    optimizer = port.resume(mapping, seen.optimizer, seen.lr_scheduler, max_norm=1.0)
    with parity.watch(seen.model, steps=3) as run:
        seen.train()
    unseen.train()
    assert_equal(seen.model.state_dict(), unseen.model.state_dict())
    assert [log.get("loss") for log in seen.state.log_history] == [
        log.get("loss") for log in unseen.state.log_history
    ]

    right = parity.check_run(run, mapping, optimizer, step_for(False))
    assert (right.verdict, right.unchecked) == ("pass", []), right
    assert {finding.question for finding in right.findings} == {"formula"}
    first = parity.check_run(run, mapping, optimizer, step_for(True)).failures[0]
    assert (first.step, first.question) == (1, "formula")


@pytest.mark.sampled(1)
@pytest.mark.parametrize("is_wrong", [True, False])
def test_a_trainer_on_bert_with_its_dropout_on(is_wrong, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, max_position_embeddings=12, **sizes)
    ids = np.random.default_rng(0).integers(1, 50, (12, 9))
    rows = [
        {"input_ids": row, "attention_mask": np.arange(9) < 9 - i % 3, "labels": i % 2}
        for i, row in enumerate(ids)
    ]
    torch.manual_seed(0)
    arguments = transformers.TrainingArguments(
        str(tmp_path),
        use_cpu=True,
        per_device_train_batch_size=4,
        max_steps=3,
        max_grad_norm=0.01,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        transformers.BertForSequenceClassification(config), arguments, train_dataset=rows
    )
    mapping = port.match(trainer.model, net := flax_bert.Bert(config, nnx.Rngs(0)), flax_bert.RENAME)
    trainer.create_optimizer_and_scheduler(3)
    optimizer = port.resume(mapping, trainer.optimizer, trainer.lr_scheduler, max_norm=0.01)
    with parity.watch(trainer.model, steps=2) as run:
        trainer.train()
    if is_wrong:
        net.blocks.drop_weights.broadcast_dims = (1,)  # One mask for all heads.
    batches = [{name: kwargs[name] for name in rows[0]} for ((_, kwargs),) in run.inputs]
    report = parity.check_run(run, mapping, optimizer, resume_trainer.train_step, batches)
    assert report.verdict == ("fail" if is_wrong else "pass"), report
    if is_wrong:
        (failure,) = report.failures
        assert "JAX shares" in failure.detail and "drop_weights" in failure.jax_at.code


def with_adapters(seed, *names):
    torch.manual_seed(seed)
    first, *others = names

    def config():
        return peft.LoraConfig(target_modules=["0"], r=2, init_lora_weights=False)

    model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(4, 4)), config(), first)
    for name in others:
        model.add_adapter(name, config())
    model.set_adapter(names[-1])
    return model


def weights_of(model, adapter):
    return model.base_model.model[0].lora_A[adapter].weight.detach()


def test_each_adapter_gets_its_own_weights_and_writes_them_back(tmp_path):
    saved, fresh = with_adapters(0, "default", "other"), with_adapters(1, "default", "other")
    saved.save_pretrained(tmp_path / "old")
    found = port.read_checkpoint(tmp_path / "old")
    found.load_into(fresh)
    assert_equal(
        [weights_of(fresh, name) for name in ("default", "other")],
        [weights_of(saved, name) for name in ("default", "other")],
    )
    weights_of(fresh, "other").add_(1)
    port.write_checkpoint(tmp_path / "new", fresh, like=found)
    back = peft.PeftModel.from_pretrained(
        torch.nn.Sequential(torch.nn.Linear(4, 4)), tmp_path / "new" / "other"
    )
    assert_equal(weights_of(back, "default"), weights_of(fresh, "other"))


def test_one_adapter_goes_where_its_folder_says_or_the_user_is_asked(tmp_path):
    saved, fresh = with_adapters(0, "default", "other"), with_adapters(1, "default", "other")
    saved.save_pretrained(tmp_path)
    untouched = weights_of(fresh, "default").clone()
    port.read_checkpoint(tmp_path / "other").load_into(fresh)
    assert_equal(
        [weights_of(fresh, "other"), weights_of(fresh, "default")], [weights_of(saved, "other"), untouched]
    )
    alone = port.read_checkpoint((tmp_path / "other").rename(tmp_path / "copy"))
    with pytest.raises(port.CheckpointError, match="pass adapter="):
        alone.load_into(fresh)
    alone.load_into(fresh, adapter="default")
    assert_equal(weights_of(fresh, "default"), weights_of(saved, "other"))


def test_the_base_models_weights_stay_beside_an_adapter(tmp_path):
    model = with_adapters(0, "default")
    model.save_pretrained(tmp_path / "adapter")
    (tmp_path / "base").mkdir()
    save_file({"w": torch.ones(2)}, tmp_path / "base" / "model.safetensors")
    port.write_checkpoint(tmp_path / "base", model, like=port.read_checkpoint(tmp_path / "adapter"))
    assert list(load_file(tmp_path / "base" / "model.safetensors")) == ["w"]
    assert (tmp_path / "base" / "adapter_config.json").exists()


def test_accelerates_scheduler_steps_once_for_each_process():
    weight = torch.nn.Parameter(torch.ones(2))
    plain = torch.optim.SGD([weight], 1.0)
    optimizer, scheduler = accelerate.Accelerator(cpu=True).prepare(
        plain, torch.optim.lr_scheduler.ExponentialLR(plain, 0.5)
    )
    with mock.patch.dict(accelerate.PartialState._shared_state, num_processes=3):
        tx, state, params = port.from_torch(optimizer, {"w": weight}, scheduler)
    for _ in range(2):
        _, state = tx.update(params, state, params)
    assert optim.current_lr(state) == 0.5**3
