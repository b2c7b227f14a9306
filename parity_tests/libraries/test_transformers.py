"""What transformers and peft save of other architectures and adapters, and transformers' Adafactor."""

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from flax import nnx

from examples import flax_llama
from jaxgrad import optim, parity, port
from parity_tests.helpers import assert_equal
from parity_tests.libraries.test_files import llama

pytestmark = [pytest.mark.usefixtures("float32"), pytest.mark.filterwarnings("ignore")]
SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
IMAGES = {"image_size": 8, "patch_size": 4}
DECODER = SMALL | {"vocab_size": 20, "num_key_value_heads": 1, "num_experts_per_tok": 2}
ARCHITECTURES = {
    "ViTModel": SMALL | IMAGES,
    "Dinov2Model": SMALL | IMAGES,
    "SwinModel": IMAGES | {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 1},
    "GPTNeoXForCausalLM": SMALL | {"vocab_size": 20},
    "MixtralForCausalLM": DECODER | {"num_local_experts": 3},
    "Qwen3MoeForCausalLM": DECODER | {"num_experts": 3, "moe_intermediate_size": 8},
}


def randomized(model, seed, only_trained=False):
    torch.manual_seed(seed)
    for p in model.parameters():
        if p.requires_grad or not only_trained:
            p.data.normal_()
    return model


def tensors_in(folder):
    return {
        k: x for file in folder.glob("*.safetensors") for k, x in safetensors.torch.load_file(file).items()
    }


@pytest.mark.sampled(3)
@pytest.mark.parametrize("shard_size", ["1GB", "8KB"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_folder_loads_and_is_written_back_as_transformers_would(name, shard_size, tmp_path):
    kind = getattr(transformers, name)
    first, second = (randomized(kind(kind.config_class(**ARCHITECTURES[name])), seed) for seed in range(2))
    first.save_pretrained(tmp_path / "first", max_shard_size=shard_size)
    saved = port.read_checkpoint(tmp_path / "first")
    saved.load_into(second)
    assert_equal(dict(second.state_dict()), dict(first.state_dict()))

    port.write_checkpoint(tmp_path / "ours", randomized(second, 2), like=saved)
    second.save_pretrained(tmp_path / "theirs")
    ours, theirs = tensors_in(tmp_path / "ours"), tensors_in(tmp_path / "theirs")
    assert ours.keys() == theirs.keys()
    assert_equal(ours, theirs)
    assert_equal(dict(kind.from_pretrained(tmp_path / "ours").state_dict()), dict(second.state_dict()))


TARGETS = {"target_modules": ["q_proj", "down_proj"]}
PROMPT = {"num_virtual_tokens": 3}
ADAPTERS = {
    "dora": lambda: peft.LoraConfig(r=2, use_dora=True, **TARGETS),
    "adalora": lambda: peft.AdaLoraConfig(init_r=4, target_r=2, total_step=10, **TARGETS),
    "ia3": lambda: peft.IA3Config(feedforward_modules=["down_proj"], **TARGETS),
    "loha": lambda: peft.LoHaConfig(r=2, **TARGETS),
    "lokr": lambda: peft.LoKrConfig(r=2, **TARGETS),
    "vera": lambda: peft.VeraConfig(r=2, **TARGETS),
    "layer norms": lambda: peft.LNTuningConfig(),
    "prompt": lambda: peft.PromptTuningConfig(**PROMPT),
    "prefix": lambda: peft.PrefixTuningConfig(**PROMPT),
}


def adapted(config, seed):
    config.task_type = "CAUSAL_LM"
    return randomized(peft.get_peft_model(llama(), config), seed, only_trained=True)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_loads_and_is_written_back_as_peft_would(kind, tmp_path):
    first, second = (adapted(ADAPTERS[kind](), seed) for seed in range(2))
    first.save_pretrained(tmp_path / "first")
    saved = port.read_checkpoint(tmp_path / "first")
    saved.load_into(second)
    assert_equal(dict(second.state_dict()), dict(first.state_dict()))

    port.write_checkpoint(tmp_path / "ours", randomized(second, 2, only_trained=True), like=saved)
    second.save_pretrained(tmp_path / "theirs")
    assert_equal(tensors_in(tmp_path / "ours"), tensors_in(tmp_path / "theirs"))


def test_a_prompt_that_an_encoder_computed_loads_only_for_inference(tmp_path):
    config = {"encoder_hidden_size": 8, **PROMPT}
    first = adapted(peft.PromptEncoderConfig(**config), 0).eval()
    first.save_pretrained(tmp_path)
    with pytest.raises(port.CheckpointError, match="inference_mode=True"):
        port.read_checkpoint(tmp_path).load_into(adapted(peft.PromptEncoderConfig(**config), 1))
    second = adapted(peft.PromptEncoderConfig(inference_mode=True, **config), 1).eval()
    port.read_checkpoint(tmp_path).load_into(second)
    assert_equal(second.get_prompt(1), first.get_prompt(1))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"warmup_init": True, "beta1": 0.9, "weight_decay": 0.1},
        {"lr": 0.01, "relative_step": False, "scale_parameter": False, "weight_decay": 0.1},
        {"lr": 0.01, "relative_step": False, "clip_threshold": 0.5, "decay_rate": -0.5, "eps": (1e-3, 2.0)},
    ],
)
def test_transformers_adafactor(options):
    report = parity.check_optimizer(
        lambda params: transformers.Adafactor(params, **options), optim.transformers_adafactor(**options)
    )
    report.assert_ok()


def test_a_sharded_folder_is_checked_without_loading_the_torch_model(tmp_path):
    config = llama().config
    config.use_cache = False
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path, max_shard_size="8KB")
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    mapping = port.match(
        model, nnx.eval_shape(lambda: flax_llama.Llama(config, nnx.Rngs(0))), flax_llama.RENAME
    )
    weights = port.read_checkpoint(tmp_path).state_dict
    recording = parity.record_model(mapping, np.array([[1, 5, 9, 2]]), modes=("eval",), state_dict=weights)
    parity.replay(recording, flax_llama.Llama(config, nnx.Rngs(0))).assert_ok()


def test_a_wrong_rotary_table_is_named_on_both_sides():
    model = llama()
    model.config.use_cache = False
    mapping = port.match(model, flax_llama.Llama(model.config, nnx.Rngs(0)), flax_llama.RENAME)
    mapping.copy_weights().model.layers.self_attn.base = 500
    first = parity.check_model(mapping, np.array([[1, 5, 9, 2, 7]]), modes=("eval",)).failures[0]
    assert "inv_freq" in first.torch_at.code and "self.base" in first.jax_at.code, first
