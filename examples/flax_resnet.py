"""ResNet-18 in Flax, under the names that timm and torchvision use."""

import jax
from flax import nnx

import jaxgrad


def conv(inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> nnx.Conv:
    return nnx.Conv(inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        stride, self.activation = outputs // inputs, jax.nn.relu
        self.conv1, self.conv2 = conv(inputs, outputs, 3, stride, rngs), conv(outputs, outputs, 3, 1, rngs)
        self.bn1, self.bn2 = (
            jaxgrad.nn.BatchNorm(outputs, rngs=rngs),
            jaxgrad.nn.BatchNorm(outputs, rngs=rngs),
        )
        shortcut = [conv(inputs, outputs, 1, stride, rngs), jaxgrad.nn.BatchNorm(outputs, rngs=rngs)]
        self.downsample = nnx.Sequential(*shortcut) if stride > 1 else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.bn2(self.conv2(self.activation(self.bn1(self.conv1(x)))))
        return jax.nn.relu(y + (x if self.downsample is None else self.downsample(x)))


class ResNet18(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv1, self.bn1 = conv(3, 64, 7, 2, rngs), jaxgrad.nn.BatchNorm(64, rngs=rngs)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nnx.Sequential(Block(inputs, outputs, rngs), Block(outputs, outputs, rngs))
            for inputs, outputs in [(64, 64), (64, 128), (128, 256), (256, 512)]
        )
        self.fc = nnx.Linear(512, 1000, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.max_pool(jax.nn.relu(self.bn1(self.conv1(x))), (3, 3), (2, 2), ((1, 1), (1, 1)))
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((1, 2)))
