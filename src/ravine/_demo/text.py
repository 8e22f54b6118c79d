"""The demo task: a small GPT learns to predict the next byte of a text."""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ravine._demo.task import RandomBatches, Task

BYTE_VALUES = 256
HEAD_WIDTH = 32
VALIDATION_SHARE = 10
VALIDATION_BYTES = 8192


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(heads[0], heads[1], heads[2], is_causal=True)
        x = x + self.projection(mixed.transpose(1, 2).flatten(2))
        output: Tensor = x + self.down(F.gelu(self.up(self.mlp_norm(x))))
        return output


class ByteGPT(nn.Module):
    def __init__(self, width: int = 128, context: int = 64, layers: int = 2) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(BYTE_VALUES, width)
        self.position_embedding = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, BYTE_VALUES, bias=False)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    def forward(self, tokens: Tensor) -> Tensor:
        positions = self.position_embedding(torch.arange(tokens.shape[1], device=tokens.device))
        logits: Tensor = self.lm_head(self.norm(self.blocks(self.token_embedding(tokens) + positions)))
        return logits


def without_repeats(text: bytes) -> bytes:
    """Each line once, so that none of the validation text is also trained on."""
    return b"\n".join(dict.fromkeys(line for line in map(bytes.strip, text.splitlines()) if line))


@cache
def python_documentation() -> bytes:
    """Half a megabyte of English that every Python has."""
    from pydoc_data.topics import topics

    return "\n".join(topics.values()).encode()


def next_byte_loss(model: nn.Module, windows: Tensor) -> Tensor:
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def text_task(
    text: bytes | None = None,
    *,
    steps: int = 600,
    batch_size: int = 16,
    context: int = 64,
    build_model: Callable[[], nn.Module] | None = None,
) -> Task:
    """Next-byte prediction on `text`, by default Python's documentation. Its last tenth is held out."""
    cleaned = without_repeats(python_documentation() if text is None else text)
    needed = VALIDATION_SHARE * (context + 1)
    if len(cleaned) < needed:
        raise ValueError(
            f"The text has {len(cleaned)} bytes once repeated lines are removed; it needs at least {needed}."
        )
    data = torch.frombuffer(bytearray(cleaned), dtype=torch.uint8)
    split = len(data) - len(data) // VALIDATION_SHARE
    training = data[:split].unfold(0, context + 1, 1)
    held_out = data[split:].unfold(0, context + 1, context)
    spread = torch.linspace(0, len(held_out) - 1, min(len(held_out), VALIDATION_BYTES // context)).long()

    def draw(generator: torch.Generator) -> Tensor:
        return training[torch.randint(len(training), (batch_size,), generator=generator)].long()

    return Task(
        build_model=build_model or partial(ByteGPT, context=context),
        loss=next_byte_loss,
        train_batches=RandomBatches(draw),
        validation_batches=held_out[spread].long().split(32),
        steps=steps,
    )
