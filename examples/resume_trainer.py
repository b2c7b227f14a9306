"""Fine-tune MiniLM with transformers' Trainer, take the middle third of the run in Flax, and hand it back.

The result has to be within 1% of where the uninterrupted run ends, as a share of how far that one moved.
"""

import itertools
import tempfile
from typing import Any

import jax
import optax
import torch
import transformers
from flax import nnx

from examples.flax_bert import RENAME, Bert
from jaxgrad import port

NAME = "sentence-transformers/all-MiniLM-L6-v2"
STEPS, BATCH = 12, 4


def sentences() -> list[dict[str, Any]]:
    """Made-up reviews of several lengths, labelled by their adjective."""
    things = ["The film", "Her second novel", "Our room by the harbour", "The soup"]
    verdicts = {"dull": 0, "a delight from start to end": 1, "a waste of money": 0, "superb": 1}
    endings = [".", ", I thought.", ", as everyone had told us."]
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(NAME), []
    for ending, thing, (verdict, label) in itertools.product(endings, things, verdicts.items()):
        encoded = tokenizer(f"{thing} was {verdict}{ending}", padding="max_length", max_length=24)
        rows.append(
            {"input_ids": encoded.input_ids, "attention_mask": encoded.attention_mask, "labels": label}
        )
    return rows


def pretrained(**config: Any) -> torch.nn.Module:
    """Without dropout by default, whose random numbers differ between the frameworks."""
    torch.manual_seed(0)
    config = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0} | config
    return transformers.AutoModelForSequenceClassification.from_pretrained(NAME, **config)


def new_trainer(folder: str, model: torch.nn.Module | None = None, **options: Any) -> transformers.Trainer:
    defaults = {
        "max_steps": STEPS,
        "save_steps": STEPS // 3,
        "per_device_train_batch_size": BATCH,
        "warmup_steps": 2,
    }
    arguments = transformers.TrainingArguments(
        folder,
        weight_decay=0.01,
        train_sampling_strategy="sequential",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
        **defaults | options,
    )
    return transformers.Trainer(model or pretrained(), arguments, train_dataset=sentences())


def loss_of(net: Bert, batch: dict[str, jax.Array]) -> jax.Array:
    logits = net(batch["input_ids"], batch["attention_mask"])["logits"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()


@nnx.jit
def train_step(net: Bert, optimizer: nnx.Optimizer, batch: dict[str, jax.Array]) -> None:
    optimizer.update(net, nnx.grad(loss_of)(net, batch))


def continue_in_flax(trainer: transformers.Trainer, source: str, target: str, steps: range) -> None:
    batches = list(trainer.get_train_dataloader())
    trainer.create_optimizer_and_scheduler(STEPS)
    run = trainer.model, trainer.optimizer, trainer.lr_scheduler
    (saved := port.read_checkpoint(source)).load_into(*run)
    mapping = port.match(trainer.model, net := Bert(trainer.model.config, nnx.Rngs(0)), RENAME)
    optimizer = port.resume(mapping, *run[1:])  # It clips as the checkpoint says that the Trainer did.
    for step in steps:
        train_step(net, optimizer, {name: x.numpy() for name, x in batches[step].items()})
    port.hand_back(mapping, optimizer, *run[1:])
    port.write_checkpoint(target, *run, like=saved)


def weights(model: torch.nn.Module) -> torch.Tensor:
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().double()


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        whole = new_trainer(f"{folder}/whole")
        start = weights(whole.model)
        whole.train()
        middle = range(STEPS // 3, 2 * STEPS // 3)
        continue_in_flax(
            new_trainer(folder), f"{folder}/whole/checkpoint-{middle.start}", f"{folder}/back", middle
        )
        rest = new_trainer(f"{folder}/rest")
        rest.train(resume_from_checkpoint=f"{folder}/back")
    share = float((weights(rest.model) - weights(whole.model)).norm() / (weights(whole.model) - start).norm())
    print(f"The run through Flax ends {share:.1e} of the displacement away from the uninterrupted one.")
    if not (share < 0.01 and rest.state.global_step == STEPS):
        raise SystemExit("That is too far.")


if __name__ == "__main__":
    main()
