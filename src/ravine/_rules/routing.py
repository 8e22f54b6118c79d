"""Finds a module's hidden matrices, which the matrix rules take. Everything else goes to AdamW."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ravine import rules

Group = dict[str, Any]
_MATRICES_HELP = 'The matrices in a parameter: "stack", "rows 3" or "stack columns 512 128".'
MATRICES = rules.option(None, _MATRICES_HELP, kind=str, added_later=True)
USE_ADAMW = rules.option(False, "Whether AdamW steps the whole group.")

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_HEAD = re.compile(r"(?:^|\.)(?:(?:lm|v|value|reward|cls)_head|score|classifier|qa_outputs)(?:$|\.)")
_LINEAR_MAP = re.compile(r"weight|proj|kernel|lora_|^w(?:\d|_|[qkvo]?$)", re.IGNORECASE)
_TABLE = re.compile(r"emb|token|bias")


def _output_layers(model: nn.Module) -> Iterator[nn.Module]:
    modules: list[Any] = list(model.modules())
    owners = [module for module in modules if hasattr(type(module), "get_output_embeddings")]
    declared = [owner.get_output_embeddings() for owner in owners]
    named = [each for name, each in model.named_modules() if _HEAD.search(name) and len(_layers(each)) == 1]
    found = [each for each in (*declared, *named) if isinstance(each, nn.Module)]
    yield from found
    # A head of another name, or one that comes after the language model's.
    if (layers := _layers(model)) and not any(hasattr(each, "lora_A") for each in model.modules() if found):
        yield layers[-1]


def _layers(module: nn.Module) -> list[nn.Module]:
    return [each for each in module.modules() if isinstance(each, (nn.Linear, *_CONVOLUTIONS))]


def _attention_blocks(name: str, outputs: int, inputs: int, config: Any) -> str:
    heads = getattr(config, "num_attention_heads", None)
    head = (getattr(config, "head_dim", None) or inputs // heads) if heads else 0
    if name == "query_key_value":  # Each head's three lie together.
        return str(outputs // head) if head and outputs % head == 0 else ""
    if name == "c_attn" and outputs == 2 * inputs and not getattr(config, "multi_query", False):
        return "2"  # cross-attention
    if outputs == 3 * (queries := heads * head if heads else inputs):
        return "3"
    keys = (outputs - queries) // 2
    return f"{queries} {keys} {keys}" if head and keys > 0 and (outputs - queries) % (2 * head) == 0 else ""


def _experts(layer: nn.Module, name: str, param: Tensor) -> str:
    down = getattr(layer, "down_proj", None)
    # GPT-OSS interleaves its gates, and its layer has biases.
    if name != "gate_up_proj" or not isinstance(down, Tensor) or hasattr(layer, "gate_up_proj_bias"):
        return "stack"
    return "stack rows 2" if param.shape[1:] == (2 * down.shape[2], down.shape[1]) else "stack columns 2"


def _matrices(path: str, layer: nn.Module, name: str, param: Tensor, config: Any) -> str | None:
    """As the option `matrices` writes them, or None for what is no linear map."""
    kind, label = type(layer).__name__, path.removesuffix(".base_layer").rpartition(".")[2]
    if sum(size > 1 for size in param.shape) < 2 or _TABLE.search(name) or re.search("Embedding|Norm", kind):
        return None
    if isinstance(layer, _CONVOLUTIONS):
        return None if layer.groups == layer.in_channels > 1 else ""  # depthwise
    if param.ndim > 2:
        is_stack = param.ndim == 3 and re.search(r"expert|moe", f"{kind} {path} {name}", re.IGNORECASE)
        return _experts(layer, name, param) if is_stack else "" if "Conv" in kind else None
    if not _LINEAR_MAP.search(name):
        return None
    axis, (outputs, inputs) = ("columns", param.shape[::-1]) if kind == "Conv1D" else ("rows", param.shape)
    if name == "in_proj_weight":
        return "rows 3"
    if label in ("gate_up_proj", "w12") and outputs % 2 == 0:
        return f"{axis} 2"
    is_fused = label.lower() in ("qkv", "qkv_proj", "to_qkv", "wqkv", "w_pack", "c_attn", "query_key_value")
    blocks = is_fused and _attention_blocks(label, outputs, inputs, config)
    return f"{axis} {blocks}" if blocks else ""


def hidden_matrices(model: nn.Module) -> dict[Tensor, str]:
    """Each with the matrices that it holds. A weight that is tied to an embedding is none."""
    found: dict[Tensor, str | None] = {}
    configs: dict[str, Any] = {}
    for path, layer in model.named_modules(remove_duplicate=False):
        configs[path] = getattr(layer, "config", None) or configs.get(path.rpartition(".")[0])
        for name, param in layer.named_parameters(recurse=False):
            if found.get(param, "") is not None:
                found[param] = _matrices(path, layer, name, param, configs[path])
    outputs = {param for layer in _output_layers(model) for param in layer.parameters()}
    return {param: split for param, split in found.items() if split is not None and param not in outputs}


def groups(
    model: nn.Module, hidden: Mapping[Tensor, str], marks: Group, adamw: Group, options: Mapping[str, Any]
) -> list[Group]:
    """The hidden matrices, then the rest. Only parameters that are alike in shape but not in kind
    need more."""
    found: list[tuple[dict[str, str], list[tuple[str, Tensor]]]] = []
    for name, param in model.named_parameters():
        if param in hidden:
            shape, matrices = "x".join(map(str, param.shape)), hidden[param]
            if not (fitting := [each for each in found if each[0].setdefault(shape, matrices) == matrices]):
                found += (fitting := [({shape: matrices}, [])])
            fitting[0][1].append((name, param))
    result: list[Group] = []
    for by_shape, params in found:
        text = "; ".join(f"{shape}: {matrices}" for shape, matrices in by_shape.items() if matrices)
        splits = {"matrices": text} if text and options.get("matrices") is None else {}
        result.append({"params": params, **marks, **splits})
    others = [(name, param) for name, param in model.named_parameters() if param not in hidden]
    return result + ([{"params": others, **adamw}] if others else [])


def hidden_stacks(model: nn.Module) -> dict[Tensor, str]:
    """`hidden_matrices`, for the rules that have no reason to split a fused projection."""
    return {param: "stack" * split.startswith("stack") for param, split in hidden_matrices(model).items()}


def check_matrices(group: Group, written: Group) -> None:
    for param in group["params"]:
        if param.ndim > 1:
            rules.matrices_of(tuple(param.shape), group["matrices"])


class Routed(rules.Optimizer):
    def routing(self, model: nn.Module) -> str:
        """Returns a printable table of the parameters, the algorithm that updates each, and its matrices.

        Args:
            model: The module that gives the parameters their names.
        """
        owners = {param: group for group in self.param_groups for param in group["params"]}
        rows = []
        for name, param in model.named_parameters():
            group = owners.get(param)
            if group is None or param.ndim < 2 or group.get("use_adamw") or not group.get("use_muon", True):
                treatment = "AdamW" if group else "not trained"
            else:
                found = rules.matrices_of(tuple(param.shape), group["matrices"])
                counts = {shape: found.whole[0] * found.shapes.count(shape) for shape in found.shapes}
                listed = ", ".join(f"{count} of {r} x {c}" for (r, c), count in counts.items())
                treatment = f"{group['ravine_rule']}: {listed}"
            rows.append((name, " x ".join(map(str, param.shape)), treatment))
        names, shapes = (max((len(row[column]) for row in rows), default=0) for column in (0, 1))
        return "\n".join(f"{name:{names}}  {shape:{shapes}}  {treatment}" for name, shape, treatment in rows)
