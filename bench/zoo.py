"""The benchmark models in PyTorch, with seeded random weights so that nothing has to be downloaded."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from bench import decoder


def conv3x3(channels_in: int, channels_out: int) -> nn.Module:
    return nn.Conv2d(channels_in, channels_out, kernel_size=3, padding=1)


def normalised_conv3x3(channels_in: int, channels_out: int) -> list[nn.Module]:
    return [nn.GroupNorm(32, channels_in), nn.SiLU(), conv3x3(channels_in, channels_out)]


class Upscaler(nn.Module):
    """Doubles a video frame's size by adding predicted detail to a nearest-neighbour enlargement."""

    def __init__(self) -> None:
        super().__init__()
        self.detail = nn.Sequential()
        for channels_in in [3] + [64] * 16:
            self.detail.extend([conv3x3(channels_in, 64), nn.PReLU(64)])
        self.detail.extend([conv3x3(64, 3 * 2 * 2), nn.PixelShuffle(2)])

    def forward(self, frame: Tensor) -> Tensor:
        return self.detail(frame) + nn.functional.interpolate(frame, scale_factor=2.0, mode="nearest")


class DecoderBlock(nn.Module):
    def __init__(self, channels_in: int, channels_out: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *normalised_conv3x3(channels_in, channels_out), *normalised_conv3x3(channels_out, channels_out)
        )
        self.shortcut = nn.Conv2d(channels_in, channels_out, 1) if channels_in != channels_out else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.branch(x)


def latent_decoder() -> nn.Module:
    """The image decoder of a latent diffusion model, less its attention block. Each side grows eightfold."""
    decoder = nn.Sequential(conv3x3(4, 512), *(DecoderBlock(512, 512) for _ in range(5)))
    for channels_in, width in [(512, 512), (512, 256), (256, 128)]:
        decoder.extend([nn.Upsample(scale_factor=2.0), conv3x3(channels_in, channels_in)])
        decoder.extend([DecoderBlock(channels_in, width), DecoderBlock(width, width), DecoderBlock(width, width)])
    return decoder.extend(normalised_conv3x3(128, 3))


class Bert(nn.Module):
    """BERT's encoder with no padding mask, which would keep PyTorch from its fastest attention kernel."""

    def __init__(self, **config: int) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        bert = BertModel(BertConfig(**config), add_pooling_layer=False)
        self.embeddings, self.layers = bert.embeddings, bert.encoder.layer

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embeddings(input_ids=tokens)
        for layer in self.layers:
            hidden = layer(hidden)
            if isinstance(hidden, tuple):
                hidden = hidden[0]
        return hidden


class WhisperBaseEncoder(nn.Module):
    def __init__(self) -> None:
        from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

        super().__init__()
        config = WhisperConfig(d_model=512, encoder_layers=6, encoder_attention_heads=8, encoder_ffn_dim=2048)
        self.encoder = WhisperEncoder(config)

    def forward(self, spectrogram: Tensor) -> Tensor:
        return self.encoder(spectrogram).last_hidden_state


def classifier(architecture: str, **config: float) -> nn.Module:
    import timm

    return timm.create_model(architecture, **config)


def random_tokens(shape: tuple[int, ...]) -> Tensor:
    return torch.randint(0, 30000, shape)


@dataclass(frozen=True)
class Entry:
    construct: Callable[[], nn.Module]
    input_shape: tuple[int, ...]
    sample: Callable[[tuple[int, ...]], Tensor] = torch.randn


_MINILM = partial(Bert, hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
ENTRIES = {
    "resnet50": Entry(partial(classifier, "resnet50"), (1, 3, 224, 224)),
    "resnet50-b32": Entry(partial(classifier, "resnet50"), (32, 3, 224, 224)),
    "efficientnet-b0": Entry(partial(classifier, "efficientnet_b0"), (1, 3, 224, 224)),
    "vit-base": Entry(partial(classifier, "vit_base_patch16_224"), (1, 3, 224, 224)),
    "minilm": Entry(_MINILM, (1, 128), random_tokens),
    "bert-base": Entry(Bert, (1, 128), random_tokens),
    "bert-base-b8": Entry(Bert, (8, 512), random_tokens),
    "whisper-encoder": Entry(WhisperBaseEncoder, (1, 80, 3000)),
    "upscaler": Entry(Upscaler, (1, 3, 720, 1280), torch.rand),
    "latent-decoder": Entry(latent_decoder, (1, 4, 64, 64)),
    "llm-fp16": Entry(partial(decoder.make, quantized=False), (1, 1), random_tokens),
    "llm-int4": Entry(partial(decoder.make, quantized=True), (1, 1), random_tokens),
}


def _initialise(path: str, layer: nn.Module) -> None:
    """Libraries' defaults would blind the output check: timm, for one, zeroes ResNet's residual branches."""
    if isinstance(layer, nn.Conv1d | nn.Conv2d):
        nn.init.kaiming_normal_(layer.weight)
    elif isinstance(layer, nn.Linear):
        gain = 1.0
        if path.endswith("output.dense"):
            gain = 0.3  # Full-size residual branches would make all of BERT's tokens alike.
        elif path.endswith(("self.query", "q_proj")):
            gain = 2.0  # Sharper attention, so that it is more than an average.
        layer.weight.normal_(std=gain / layer.in_features**0.5)
    elif isinstance(layer, nn.BatchNorm2d | nn.GroupNorm | nn.LayerNorm):
        layer.weight.uniform_(*((0.2, 0.6) if isinstance(layer, nn.BatchNorm2d) else (0.5, 1.5)))
        layer.bias.normal_(std=0.2)


@torch.no_grad()
def build(name: str) -> nn.Module:
    """The model in fp16. Every process gets the same weights."""
    torch.manual_seed(0)
    model = ENTRIES[name].construct()
    for path, layer in model.named_modules():
        _initialise(path, layer)
    batch_norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    if batch_norms:
        # One batch sets the running statistics, which keeps activations at unit scale.
        for layer in batch_norms:
            layer.momentum = 1.0
        model.train()(torch.randn(16, *ENTRIES[name].input_shape[1:]))
    return model.eval().half()


def fresh_input(name: str) -> Tensor:
    """A random input that differs from call to call and from run to run."""
    torch.default_generator.seed()
    entry = ENTRIES[name]
    tensor = entry.sample(entry.input_shape)
    return tensor.half() if tensor.is_floating_point() else tensor
