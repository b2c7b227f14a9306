"""timm's and diffusers' averages go to JAX and back."""

import functools

import pytest
from diffusers.training_utils import EMAModel
from timm.utils import ModelEma, ModelEmaV2, ModelEmaV3

from parity_tests.port.test_averages import assert_goes_there_and_back


def of_timm(kind, passes_step=False, **options):
    def update(average, model, step):
        average.update(model, **{"step": step} if passes_step else {})

    return functools.partial(kind, decay=0.75, **options), update


def of_diffusers(**options):
    return lambda model: EMAModel(model.parameters(), **options), lambda ema, model, _: ema.step(
        model.parameters()
    )


AVERAGES = {
    "timm 1": of_timm(ModelEma),
    "timm 2": of_timm(ModelEmaV2),
    "timm 3": of_timm(ModelEmaV3),
    "timm 3 warming up": of_timm(ModelEmaV3, True, use_warmup=True, min_decay=0.55, exclude_buffers=True),
    "timm 3 delayed": of_timm(ModelEmaV3, True, update_after_step=3),
    "diffusers": of_diffusers(decay=0.4),
    "diffusers warming up": of_diffusers(use_ema_warmup=True, update_after_step=3, foreach=True),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", AVERAGES)
def test_an_average_goes_there_and_back(name):
    assert_goes_there_and_back(*AVERAGES[name])
