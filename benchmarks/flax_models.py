"""How `parity.check_model` judges ports that others wrote: the Flax models of transformers 4.57.

Each is checked against the torch model beside it, at a tiny size, in both modes and with its dropout on. It
exits with 1 if a verdict is not the one that reading the two sources gives.
"""

import argparse
import concurrent.futures
import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
import transformers

from benchmarks.power import start_worker
from jaxgrad import parity, port

_ENCODER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = _ENCODER | {"vocab_size": 50, "max_position_embeddings": 20}
_DECODER = _TEXT | {"num_key_value_heads": 2}
_GPT = {"vocab_size": 50, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 20}
_SEQ2SEQ = {"vocab_size": 50, "d_model": 16, "max_position_embeddings": 20} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}
_SHARED_MASK = "broadcast_dropout=False"


class Architecture(NamedTuple):
    """`name` is as in `BertModel`. A mode with a fault has a text that its report or a suspect holds."""

    name: str
    config: dict[str, Any]
    in_eval: str = ""
    in_train: str = ""
    layouts: dict[str, str] | None = None


# Most pass `broadcast_dropout=True` to Flax's attention, which is a fault where that has dropout by default.
ARCHITECTURES = {
    "BERT": Architecture("Bert", _TEXT, in_train=_SHARED_MASK),
    "RoBERTa": Architecture("Roberta", _TEXT, in_train=_SHARED_MASK),
    "RoBERTa, pre-norm": Architecture("RobertaPreLayerNorm", _TEXT, in_train=_SHARED_MASK),
    "ALBERT": Architecture("Albert", _TEXT | {"embedding_size": 8}),
    # Without `token_type_ids`, Flax takes ones and torch zeros.
    "ELECTRA": Architecture("Electra", _TEXT | {"embedding_size": 8}, "token_type", _SHARED_MASK),
    "DistilBERT": Architecture(
        "DistilBert", {"vocab_size": 50, "dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 2}
    ),
    "RoFormer": Architecture("RoFormer", _TEXT, in_train=_SHARED_MASK),
    "ViT": Architecture("ViT", _ENCODER | {"image_size": 8, "patch_size": 4}),
    "GPT-2": Architecture(
        "GPT2",
        _GPT,
        in_train=_SHARED_MASK,
        layouts={
            f"h.*.{x}.weight": "transpose" for x in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
        },
    ),
    "GPT-J": Architecture("GPTJ", _GPT | {"rotary_dim": 4}),
    "GPT-Neo": Architecture(
        "GPTNeo",
        {"vocab_size": 50, "hidden_size": 16, "num_layers": 2, "num_heads": 2, "window_size": 3}
        | {"attention_types": [[["global", "local"], 1]], "max_position_embeddings": 20},
    ),
    "OPT": Architecture("OPT", _TEXT | {"ffn_dim": 24, "word_embed_proj_dim": 16}),
    "BLOOM": Architecture("Bloom", {"vocab_size": 50, "hidden_size": 16, "n_layer": 2, "n_head": 2}),
    "Llama": Architecture("Llama", _DECODER),
    # Flax has 10000 written into its table.
    "Llama, rope_theta": Architecture("Llama", _DECODER | {"rope_theta": 500.0}, "sincos"),
    # `triu(k=-window)` lets a token see one more than the window.
    "Mistral": Architecture("Mistral", _DECODER | {"sliding_window": 3}, "jnp.triu("),
    "Gemma": Architecture("Gemma", _DECODER | {"head_dim": 8}),
    "BART": Architecture("Bart", _SEQ2SEQ),
    "Pegasus": Architecture("Pegasus", _SEQ2SEQ),
    "Marian": Architecture("Marian", _SEQ2SEQ | {"pad_token_id": 1, "decoder_start_token_id": 1}),
}


def inputs_for(config: Any) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    if hasattr(config, "image_size"):
        return {"pixel_values": rng.standard_normal((3, 3, 8, 8), np.float32)}
    inputs = {"input_ids": rng.integers(3, 50, (3, 7))}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = rng.integers(3, 50, (3, 5))
    return inputs


class Built(NamedTuple):
    row: Architecture
    mapping: port.Mapping
    flax_fn: Callable[..., Any]
    inputs: dict[str, np.ndarray]


def built(row: Architecture, flax_class: Any = None) -> Built:
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    config = getattr(transformers, f"{row.name}Config")(**row.config, use_cache=False)
    model = getattr(transformers, f"{row.name}Model")(config)
    for weight in model.parameters():
        if weight.requires_grad:  # Training leaves no gain at 1, no bias at 0, and no attention flat.
            weight.data += 0.2 * torch.randn_like(weight)
    net = (flax_class or getattr(transformers, f"Flax{row.name}Model"))(config, _do_init=False)
    shapes = net.params_shape_tree
    fixed = [name for name, weight in model.named_parameters() if not weight.requires_grad]
    mapping = port.match(model, {"params": shapes}, layouts=row.layouts, ignore=fixed)
    mapping.copy_weights()

    def flax_fn(variables: Any, train: bool, **inputs: Any) -> Any:
        key = jax.random.key(0) if train else None
        mode = {"deterministic": not train} if row.name == "OPT" else {"train": train}
        return net(**inputs, params=variables["params"], dropout_rng=key, **mode).last_hidden_state, {}

    return Built(row, mapping, flax_fn, inputs_for(config))


def checked(models: Built, mode: str) -> parity.Report:
    return parity.check_model(
        models.mapping,
        kwargs=models.inputs,
        modes=(mode,),
        torch_fn=lambda model, **inputs: model(**inputs).last_hidden_state,
        flax_fn=models.flax_fn,
        channels_last=False,
    )


def verdicts(name: str) -> tuple[list[str], int]:
    """Return the verdict in each mode, and how many of them the sources contradict."""
    row = ARCHITECTURES[name]
    cells = []
    errors = 0
    for mode, fault in (("eval", row.in_eval), ("train", row.in_train or row.in_eval)):
        report = checked(built(row), mode)
        cells.append(report.verdict)
        suspects = [at.code for finding in report.failures for at in finding.suspects]
        said = " ".join([*str(report).split(), *suspects])
        if report.verdict != ("fail" if fault else "pass") or fault not in said:
            errors += 1
            print(f"{name}, {mode}\n{report}\n", flush=True)
    jax.clear_caches()
    return cells, errors


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", action="store_true", help="run three of the architectures")
    parser.add_argument("--only", default="", help="run those whose name has this in it")
    args = parser.parse_args()
    names = ["GPT-2", "Mistral", "ViT"] if args.sample else [x for x in ARCHITECTURES if args.only in x]
    with tempfile.TemporaryDirectory() as cache:
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(2, context, start_worker, (cache,)) as pool:
            results = dict(zip(names, pool.map(verdicts, names), strict=True))
    print("| architecture | eval | train |\n|---|---|---|")
    for name, (cells, _) in results.items():
        print(f"| {name} |", " | ".join(cells), "|")
    errors = sum(count for _, count in results.values())
    print(f"The sources contradict {errors} of {2 * len(names)} verdicts.")
    return int(errors > 0)


if __name__ == "__main__":
    sys.exit(main())
