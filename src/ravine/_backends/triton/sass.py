"""Follows a thread through the loops of NVIDIA's machine code, as nvdisasm prints it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_LINE = re.compile(r"^(\S+):$|^\s+/\*\w+\*/\s+(@\S+ )?\s*([\w.]+)(.*);", re.MULTILINE)


class Pass(NamedTuple):
    """One way through a loop. The least is the usual one: it calls no slow path, and skips no store."""

    calls: int = 0
    minus_stores: int = 0
    instructions: int = 0
    vector_bytes: int = 0  # loaded and stored, 64 bits or more at a time

    def after(self, op: str) -> "Pass":
        bits = re.match(r"(?:LDG|STG)\..*\b(64|128|256)\b", op)
        own = op.startswith("CALL"), -op.startswith("STG"), 1, int(bits[1]) // 8 if bits else 0
        return Pass(*map(sum, zip(self, own, strict=True)))


def passes(listing: str) -> Iterator[Pass]:
    """The usual pass of each loop."""
    labels: dict[str, int] = {}
    code: list[tuple[str, str | None, bool]] = []
    for label, guard, op, operands in _LINE.findall(listing):
        if label:
            labels[label] = len(code)
            continue
        # BRA.DIV is taken only by a warp that has diverged.
        jump = re.search(r"`\((.+)\)", operands) if op.startswith("BRA") and "DIV" not in op else None
        goes_on = bool(guard) or ("," in operands if jump else not op.startswith(("EXIT", "RET", "BRX")))
        code.append((op, jump[1] if jump else None, goes_on))
    for end, (last, head, _) in enumerate(code):
        if head is None or labels[head] > end:
            continue
        best = {labels[head]: Pass()}
        for place, (op, target, goes_on) in enumerate(code[labels[head] : end], labels[head]):
            for following in [place + 1] * goes_on + ([labels[target]] if target else []):
                if place in best and following > place:
                    way = best[place].after(op)
                    best[following] = min(way, best.get(following, way))
        if end in best:
            yield best[end].after(last)
