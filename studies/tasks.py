"""Small training tasks of four kinds. Each takes a few seconds a run on one core.

`TASKS[name]()` builds one, and `ADAMW_LR[name]` is near the best lr for AdamW clipped at 1.
"""

import copy
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import nn

from ravine._demo.task import RandomBatches, Task
from ravine._demo.text import BYTE_VALUES, ByteGPT, python_documentation, text_task, without_repeats

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"


@cache
def transformer(steps=400, batch_size=16):
    """The demo's GPT at half its width and context."""
    return text_task(steps=steps, batch_size=batch_size, context=32, build_model=partial(ByteGPT, 64, 32))


class ByteLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(BYTE_VALUES, 32)
        self.lstm = nn.LSTM(32, 128, batch_first=True)
        self.lm_head = nn.Linear(128, BYTE_VALUES)

    def forward(self, tokens):
        return self.lm_head(self.lstm(self.embedding(tokens))[0])


@cache
def recurrent(steps=400):
    """An LSTM with torch's default initialisation, on the demo's text."""
    return text_task(steps=steps, context=32, build_model=ByteLSTM)


class DigitNet(nn.Sequential):
    def __init__(self):
        layers = []
        for inputs, outputs, stride in [(1, 16, 1), (16, 32, 2), (32, 64, 2)]:
            convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


@cache
def convolutional(steps=400, batch_size=64):
    """scikit-learn's copy of the UCI handwritten digits, shifted and noisy so that the loss stays above 0."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images = F.pad(torch.tensor(digits.images, dtype=torch.float32)[order] / 16, (4, 4, 4, 4))
    crops = images.unfold(1, 12, 1).unfold(2, 12, 1)
    labels = torch.tensor(digits.target)[order]

    def draw(first, last, count, generator):
        chosen = torch.randint(first, last, (count,), generator=generator)
        row, column = torch.randint(5, (2, count), generator=generator)
        noise = 0.3 * torch.randn(count, 12, 12, generator=generator)
        return (crops[chosen, row, column] + noise).unsqueeze(1), labels[chosen]

    generator = torch.Generator().manual_seed(0)
    return Task(
        build_model=DigitNet,
        loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
        train_batches=RandomBatches(partial(draw, 0, 1400, batch_size)),
        validation_batches=[draw(1400, len(labels), 512, generator) for _ in range(8)],
        steps=steps,
    )


class LowRankAdapter(nn.Module):
    def __init__(self, frozen, rank=8):
        super().__init__()
        self.frozen = frozen
        self.lora_a = nn.Linear(frozen.in_features, rank, bias=False)
        self.lora_b = nn.Linear(rank, frozen.out_features, bias=False)
        nn.init.zeros_(self.lora_b.weight)

    def forward(self, x):
        return self.frozen(x) + 2 * self.lora_b(self.lora_a(x))


class AdaptedLayer(nn.Module):
    """A pretrained layer with adapters on its query, value and output matrices, and a new classifier."""

    def __init__(self, layer, classes):
        super().__init__()
        self.layer = copy.deepcopy(layer).requires_grad_(False)
        attention = self.layer.attention
        attention.self.query = LowRankAdapter(attention.self.query)
        attention.self.value = LowRankAdapter(attention.self.value)
        self.layer.output.dense = LowRankAdapter(self.layer.output.dense)
        self.head = nn.Linear(attention.output.dense.out_features, classes)

    def forward(self, hidden):
        return self.head(self.layer(hidden))


@cache
def _pretrained_features(length=16, windows=1536, classes=128):
    """The input of MiniLM's second layer for windows of text, and for each token the one that follows it."""
    from transformers import AutoModel, AutoTokenizer, logging

    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(PRETRAINED)
    model = AutoModel.from_pretrained(PRETRAINED, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    text = without_repeats(python_documentation()).decode()
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    rows = tokens.unfold(0, length + 1, length)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:windows]]
    # The commonest tokens have a class each; class 0 is all the others.
    label = torch.zeros(tokenizer.vocab_size, dtype=torch.long)
    label[tokens.bincount().topk(classes - 1).indices] = torch.arange(1, classes)
    with torch.no_grad():
        hidden = [model.encoder.layer[0](model.embeddings(part[:, :-1])) for part in rows.split(128)]
    return model.encoder.layer[1], torch.cat(hidden), label[rows[:, 1:]], classes


@cache
def lora(steps=200, batch_size=8):
    """LoRA on the second layer of MiniLM, which learns to name the token to the right of each position.

    The frozen layer below it is run once, and the layers above it are dropped.
    """
    layer, hidden, labels, classes = _pretrained_features()
    held_out = 128

    def draw(generator):
        chosen = torch.randint(held_out, len(hidden), (batch_size,), generator=generator)
        return hidden[chosen], labels[chosen]

    return Task(
        build_model=partial(AdaptedLayer, layer, classes),
        loss=lambda model, batch: F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten()),
        train_batches=RandomBatches(draw),
        validation_batches=[(hidden[:held_out], labels[:held_out])],
        steps=steps,
    )


TASKS = {"transformer": transformer, "convolutional": convolutional, "recurrent": recurrent, "lora": lora}
ADAMW_LR = {"transformer": 4e-3, "convolutional": 5e-2, "recurrent": 3e-2, "lora": 2e-2}
