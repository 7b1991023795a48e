"""Kinds of network beyond ResNet, BERT and ViT, at the sizes that people serve, with random weights.

Each has one input: `x` for an image or a sound, or `input_ids` for a text.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import exported
import numpy as np
import timm
import torch
import transformers
from cases import Request, images, tokens
from torch import nn


class Architecture(NamedTuple):
    build: Callable[[], Any]
    # Makes the inputs for a batch size.
    inputs: Callable[[int], Request]
    exporter: str = "torchscript"


def conv_relu(inputs: int, outputs: int) -> Any:
    conv = nn.Conv2d(inputs, outputs, 3, padding=1)
    # The default initialisation would let the signal fade over so many layers.
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    return nn.Sequential(conv, nn.ReLU())


class UNet(nn.Module):  # type: ignore[misc]
    """Four levels of two convolutions each, with transposed convolutions and concatenated skip connections."""

    def __init__(self) -> None:
        super().__init__()
        widths = [32, 64, 128, 256, 512]
        upward = list(pairwise(reversed(widths)))
        self.down = nn.ModuleList(self.block(inputs, outputs) for inputs, outputs in pairwise([3, *widths]))
        self.upsample = nn.ModuleList(nn.ConvTranspose2d(inputs, outputs, 2, stride=2) for inputs, outputs in upward)
        self.up = nn.ModuleList(self.block(inputs, outputs) for inputs, outputs in upward)
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def block(inputs: int, outputs: int) -> Any:
        return nn.Sequential(conv_relu(inputs, outputs), conv_relu(outputs, outputs))

    def forward(self, x: Any) -> Any:
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for upsample, block in zip(self.upsample, self.up, strict=True):
            x = block(torch.cat([skips.pop(), upsample(x)], dim=1))
        return self.head(x)


class Detector(nn.Module):  # type: ignore[misc]
    """A one-stage detector: ResNet-18, a feature pyramid of three levels, and a head that they share."""

    def __init__(self) -> None:
        super().__init__()
        width = 128
        self.backbone = exported.convolutional("resnet18")
        self.lateral = nn.ModuleList(nn.Conv2d(inputs, width, 1) for inputs in (512, 256, 128))
        # Each position predicts a box and 80 classes.
        self.head = nn.Sequential(conv_relu(width, width), conv_relu(width, width), nn.Conv2d(width, 4 + 80, 1))

    def forward(self, x: Any) -> Any:
        features = self.backbone.forward_intermediates(x, indices=3, intermediates_only=True)
        levels: list[Any] = []
        for lateral, feature in zip(self.lateral, reversed(features), strict=True):
            level = lateral(feature)
            if levels:
                level = level + nn.functional.interpolate(levels[-1], scale_factor=2)
            levels.append(level)
        return torch.cat([self.head(level).flatten(2) for level in levels], dim=2)


def from_timm(name: str, **options: Any) -> Any:
    return exported.randomise_biases_and_norms(timm.create_model(name, **options))


def mpnet() -> Any:
    config = transformers.MPNetConfig()
    return exported.randomise_biases_and_norms(transformers.MPNetModel(config, add_pooling_layer=False))


def rotary_decoder() -> Any:
    """A Llama of 135M parameters, which reads a whole prompt."""
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        use_cache=False,
    )
    return exported.randomise_biases_and_norms(transformers.LlamaModel(config))


def whisper_encoder() -> Any:
    config = transformers.WhisperConfig(d_model=512, encoder_layers=6, encoder_attention_heads=8, encoder_ffn_dim=2048)
    return exported.randomise_biases_and_norms(transformers.models.whisper.modeling_whisper.WhisperEncoder(config))


def wav2vec2() -> Any:
    model = exported.randomise_biases_and_norms(transformers.Wav2Vec2Model(transformers.Wav2Vec2Config()))
    # Serving folds the weight norm into its weight.
    nn.utils.parametrize.remove_parametrizations(model.encoder.pos_conv_embed.conv, "weight")
    return model


def segformer() -> Any:
    config = transformers.SegformerConfig(num_labels=19)
    return exported.randomise_biases_and_norms(transformers.SegformerForSemanticSegmentation(config))


def square_images(side: int, batch: int) -> Request:
    return {"x": images(batch, side, side)}


def token_ids(batch: int) -> Request:
    return {"input_ids": tokens(batch, 128)["input_ids"]}


def noise(shape: tuple[int, ...], batch: int) -> Request:
    return {"x": np.random.default_rng(batch).standard_normal((batch, *shape), dtype=np.float32)}


ARCHITECTURES = {
    "mpnet": Architecture(mpnet, token_ids),
    # TorchScript cannot export the way that transformers builds a causal mask.
    "llama": Architecture(rotary_decoder, token_ids, "dynamo"),
    "swin": Architecture(partial(from_timm, "swin_tiny_patch4_window7_224"), partial(square_images, 224)),
    # With its default layer scale of 1e-6, a fresh ConvNeXt's blocks would not show in its output.
    "convnext": Architecture(partial(from_timm, "convnext_tiny", ls_init_value=0.2), partial(square_images, 224)),
    "efficientnet": Architecture(partial(exported.convolutional, "efficientnet_b0"), partial(square_images, 224)),
    "whisper": Architecture(whisper_encoder, partial(noise, (80, 3000))),
    "wav2vec2": Architecture(wav2vec2, partial(noise, (5 * 16_000,))),
    "segformer": Architecture(segformer, partial(square_images, 512)),
    "detector": Architecture(Detector, partial(square_images, 640)),
    "unet": Architecture(UNet, partial(square_images, 256)),
}
