"""No wrong pair is offered for other people's architectures, with every name changed on the JAX side."""

import pytest
import timm
import torch
import torchvision
import transformers

from parity_tests.port.test_alignment import assert_no_wrong_pair

pytestmark = pytest.mark.filterwarnings("ignore")


def of_transformers(name, **options):
    return lambda: transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **options))


ARCHITECTURES = {
    "bert": of_transformers("bert", num_hidden_layers=3),
    "gpt2": of_transformers("gpt2", n_layer=3),
    "llama": of_transformers("llama", num_hidden_layers=3, hidden_size=64, intermediate_size=128),
    "t5": of_transformers("t5", num_layers=3),
    "bart": of_transformers("bart", encoder_layers=2, decoder_layers=2),
    "whisper": of_transformers("whisper"),
    "vit": lambda: timm.create_model("vit_tiny_patch16_224"),
    "convnext": lambda: timm.create_model("convnext_atto"),
    "swin": lambda: timm.create_model("swin_tiny_patch4_window7_224"),
    "resnet50": torchvision.models.resnet50,
    "mobilenet": torchvision.models.mobilenet_v3_small,
    "vgg": torchvision.models.vgg11_bn,
}


@pytest.mark.sampled(12)
@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_no_wrong_pair_is_offered(name, is_sorted):
    with torch.device("meta"):
        model = ARCHITECTURES[name]()
    share = assert_no_wrong_pair(model, 0, is_sorted)
    # BART and Whisper declare their keys before their queries, so their order settles nothing.
    assert share == 1 or (share > 0 and (is_sorted or name in ("bart", "whisper")))
