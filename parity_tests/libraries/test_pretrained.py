"""Right ports of three pretrained models pass, and faults planted in them are blamed on one place."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import timm
import torch
import transformers
from flax import nnx
from sklearn.datasets import load_sample_images

import jaxgrad
from examples import flax_bert, resume_trainer
from examples.flax_resnet import ResNet18
from jaxgrad import optim, parity, port, schedules

pytestmark = [pytest.mark.usefixtures("float32"), pytest.mark.filterwarnings("ignore")]


def matched(model, make, rename=None):
    mapping = port.match(model, nnx.eval_shape(make), rename)
    mapping.copy_weights()
    return mapping


def assert_blamed(report, place):
    assert [failure.name for failure in report.failures] == [place], report


def resnet():
    mapping = port.match(timm.create_model("resnet18.a1_in1k", pretrained=True), ResNet18(nnx.Rngs(0)))
    mapping.copy_weights()
    return mapping


def photos(seed):
    """Crops of the two photographs that scikit-learn ships."""
    images, corners = load_sample_images().images, np.random.default_rng(seed).integers(0, 300, (4, 2))
    crops = [images[i % 2][y : y + 64, x : x + 64] for i, (y, x) in enumerate(corners)]
    return np.moveaxis((np.stack(crops) / 255 - 0.45) / 0.225, -1, 1).astype("float32")


@pytest.mark.slow
def test_resnet():
    mapping = resnet()
    for seed in range(2):
        parity.check_model(mapping, photos(seed), seed=seed).assert_ok()
    sgd = torch.optim.SGD(mapping.torch_model.parameters(), 1e-3, momentum=0.9, weight_decay=1e-4)
    parity.check_training(
        mapping,
        sgd,
        port.resume(mapping, sgd),
        lambda model, x: -model(x).log_softmax(-1)[:, 0].mean(),
        lambda net, x: -jax.nn.log_softmax(net(jnp.moveaxis(x, 1, -1)))[:, 0].mean(),
        map(photos, range(2, 5)),
    ).assert_ok()


def halved_gradient(x):
    return jaxgrad.scaled_gradient(jax.nn.relu(x), 0.5)


# name: (the layer, its attribute, the wrong value, the mode, the place to blame)
RESNET_FAULTS = {
    "SAME padding": (lambda n: n.layer3.layers[0].conv1, "padding", "SAME", "eval", "layer3.0.conv1"),
    "eps": (lambda n: n.layer2.layers[1].bn1, "eps", 1e-3, "eval", "layer2.1.bn1"),
    "momentum": (lambda n: n.bn1, "momentum", 0.01, "train", "bn1"),
    "leaky": (
        lambda n: n.layer1.layers[1],
        "activation",
        jax.nn.leaky_relu,
        "eval",
        "between layer1.1.bn1 and layer1.1.conv2",
    ),
    "gradient": (
        lambda n: n.layer4.layers[0],
        "activation",
        halved_gradient,
        "train",
        "between layer4.0.bn1 and layer4.0.conv2",
    ),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", RESNET_FAULTS)
def test_resnet_faults(name):
    layer, attribute, value, mode, place = RESNET_FAULTS[name]
    mapping = resnet()
    assert hasattr(layer(mapping.flax_model), attribute)
    setattr(layer(mapping.flax_model), attribute, value)
    assert_blamed(parity.check_model(mapping, photos(0), modes=(mode,)), place)


def bert(block=flax_bert.Block, layers=6, dropout=0.1, **wrong):
    model = resume_trainer.pretrained(
        num_hidden_layers=layers, hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout
    )
    config = type(model.config)(**model.config.to_dict() | wrong)
    mapping = port.match(model, flax_bert.Bert(config, nnx.Rngs(0), block), flax_bert.RENAME)
    mapping.copy_weights()
    return mapping


@functools.cache
def reviews(seed):
    rows = resume_trainer.sentences()[13 * seed :][:4]
    return {name: np.array([row[name] for row in rows]) for name in ("input_ids", "attention_mask")}


@pytest.mark.slow
def test_bert():
    mapping = bert()
    for seed in range(3):
        parity.check_model(mapping, kwargs=reviews(seed), seed=seed).assert_ok()


class TanhGelu(flax_bert.Block):
    def activate(self, x):
        return jax.nn.gelu(x)


class Unmasked(flax_bert.Block):
    def attend(self, x, mask):
        return super().attend(x, jnp.ones_like(mask))


class InOneLayer(flax_bert.Block):
    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.gain = nnx.Variable(jnp.ones(()))

    def activate(self, x):
        return self.gain[...] * super().activate(x)


LAYER = "bert.encoder.layer"
BERT_FAULTS = {
    "tanh gelu": ({"block": TanhGelu}, f"between {LAYER}.0.intermediate.dense and {LAYER}.0.output.dense"),
    "no mask": (
        {"block": Unmasked},
        f"between bert.embeddings.LayerNorm and {LAYER}.0.attention.output.dense",
    ),
    "heads": (
        {"num_attention_heads": 6},
        f"between bert.embeddings.LayerNorm and {LAYER}.0.attention.output.dense",
    ),
    "one layer": ({"block": InOneLayer}, f"between {LAYER}.2.intermediate.dense and {LAYER}.2.output.dense"),
    "no attention dropout": ({"attention_probs_dropout_prob": 0.0}, f"{LAYER}.0.attention.self"),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", BERT_FAULTS)
def test_bert_faults(name):
    options, place = BERT_FAULTS[name]
    mapping = bert(layers=3, **options)
    if name == "one layer":
        mapping.flax_model.blocks.gain[2] = 1.001
    assert_blamed(
        parity.check_model(mapping, kwargs=reviews(0), modes=("eval" if name == "heads" else "train",)), place
    )


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class DecoderLayer(nnx.Module):
    def __init__(self, config, fault, rngs):
        def linear(inputs, outputs):
            return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)

        width, inner, shared = (
            config.hidden_size,
            config.intermediate_size,
            config.num_key_value_heads * config.head_dim,
        )
        self.fault, self.size, self.base = fault, config.head_dim, config.rope_parameters["rope_theta"]
        self.self_attn = nnx.Dict(
            q_proj=linear(width, width),
            k_proj=linear(width, shared),
            v_proj=linear(width, shared),
            o_proj=linear(width, width),
        )
        self.mlp = nnx.Dict(
            gate_proj=linear(width, inner), up_proj=linear(width, inner), down_proj=linear(inner, width)
        )
        self.input_layernorm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, rngs=rngs)
        self.post_attention_layernorm = nnx.RMSNorm(
            width, epsilon=1e-6 if fault == "eps" else config.rms_norm_eps, rngs=rngs
        )

    def rotated(self, x):
        base = 10_000 if self.fault == "rotary base" else self.base
        angles = jnp.arange(x.shape[1])[:, None, None] * base ** -(jnp.arange(0, self.size, 2) / self.size)
        a, b = (x[..., ::2], x[..., 1::2]) if self.fault == "rotary pairs" else jnp.split(x, 2, -1)
        return jnp.concatenate(
            [a * jnp.cos(angles) - b * jnp.sin(angles), b * jnp.cos(angles) + a * jnp.sin(angles)], -1
        )

    def __call__(self, x, mask):
        h, attention, mlp = self.input_layernorm(x), self.self_attn, self.mlp
        q, k, v = (
            layer(h).reshape(*x.shape[:2], -1, self.size)
            for layer in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        keys = None if self.fault == "padding" else mask[:, None, None] > 0
        mixed = jax.nn.dot_product_attention(self.rotated(q), self.rotated(k), v, mask=keys, is_causal=True)
        x = x + attention.o_proj(mixed.reshape(x.shape))
        h = self.post_attention_layernorm(x)
        return x + mlp.down_proj(
            (jax.nn.gelu if self.fault == "gelu" else jax.nn.silu)(mlp.gate_proj(h)) * mlp.up_proj(h)
        )


class Decoder(nnx.Module):
    def __init__(self, config, fault, rngs):
        self.embed_tokens = nnx.Embed(config.vocab_size, config.hidden_size, rngs=rngs)
        self.layers = nnx.List(
            [DecoderLayer(config, fault if i == 1 else None, rngs) for i in range(config.num_hidden_layers)]
        )
        self.norm = nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, rngs=rngs)

    def __call__(self, input_ids, attention_mask):
        x = self.embed_tokens(input_ids)
        for layer in self.layers:
            x = layer(x, attention_mask)
        return self.norm(x)


def check_decoder(fault=None, seed=0, **options):
    model = transformers.AutoModel.from_pretrained(SMOL, num_hidden_layers=3, dtype=torch.float32)
    texts = [
        "The quick brown fox jumps over the lazy dog again",
        "Rain",
        "Two and two make four",
        "It was late, and the last train had left",
    ]
    batch = dict(
        transformers.AutoTokenizer.from_pretrained(SMOL, padding_side="left")(
            texts[seed:][:2], padding=True, return_tensors="np"
        )
    )
    mapping = matched(model, lambda: Decoder(model.config, fault, nnx.Rngs(0)))
    return parity.check_model(mapping, kwargs=batch, mask=batch["attention_mask"], seed=seed, **options)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("seed", range(3))
def test_decoder(seed):
    check_decoder(seed=seed).assert_ok()


ATTENTION = "between layers.1.self_attn.v_proj and layers.1.self_attn.o_proj"
DECODER_FAULTS = {
    "rotary base": ATTENTION,
    "rotary pairs": ATTENTION,
    "padding": ATTENTION,
    "eps": "layers.1.post_attention_layernorm",
    "gelu": "between layers.1.mlp.gate_proj and layers.1.mlp.up_proj",
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", DECODER_FAULTS)
def test_decoder_faults(name):
    assert_blamed(check_decoder(name, modes=("eval",)), DECODER_FAULTS[name])


@pytest.mark.slow
def test_a_trainers_loop_passes_against_a_right_step_and_fails_against_wrong_ones(tmp_path):
    mapping = bert(layers=2, dropout=0.0)
    options = {
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.01,  # It clips in steps 1 and 3.
        "max_steps": 4,
        "warmup_steps": 0,
        "save_strategy": "no",
    }
    with parity.watch(mapping.torch_model, steps=3) as run:
        resume_trainer.new_trainer(str(tmp_path), mapping.torch_model, **options).train()

    def kinds(params):
        """The Trainer decays neither biases nor norms."""
        return jax.tree.map_with_path(
            lambda path, _: any(x in str(path) for x in ("'bias'", "'scale'")), params
        )

    def check(rate=5e-5, decay=0.01, max_norm=0.01, total=4, divisor=1):
        schedule = schedules.linear_lr(rate, 1.0, 0.0, total)
        groups = {
            is_plain: optim.adamw(schedule, weight_decay=0 if is_plain else decay)
            for is_plain in (False, True)
        }
        tx = optax.chain(optim.clip_grad_norm(max_norm), optax.partition(groups, kinds))

        @nnx.jit
        def step(net, optimizer, calls):
            def loss(net):
                return sum(resume_trainer.loss_of(net, kwargs) for _, kwargs in calls) / divisor

            optimizer.update(net, nnx.grad(loss)(net))

        return parity.check_run(run, mapping, nnx.Optimizer(mapping.flax_model, tx, wrt=nnx.Param), step)

    check().assert_ok()
    for wrong, step, said in [
        ({"rate": 5.05e-5}, 1, "times 1.01: another learning rate"),
        ({"decay": 0.0}, 1, "less weight decay"),
        ({"max_norm": 1e9}, 1, "torch's clipping, which the port lacks"),
        ({"total": 5}, 2, "another learning rate"),
        ({"divisor": 2}, 1, "The loss is"),  # Clipping hides the factor, but for the 1e-6 that it adds.
    ]:
        first = check(**wrong).failures[0]
        assert first.step == step and said in str(first), first
