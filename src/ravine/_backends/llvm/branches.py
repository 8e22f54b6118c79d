"""Finds the choices that a whole block makes alike, so that the loop can branch rather than work out
both sides."""

from ravine._expressions.kernel import BLOCK_OPERATIONS, Kernel


class Branches:
    def __init__(self, kernel: Kernel) -> None:
        code = self._code = kernel.instructions
        # The instructions that have one value for the block, and those of them that vary between blocks.
        self.uniform: set[int] = set()
        by_block: set[int] = set()
        for number, step in enumerate(code):
            if step.op in BLOCK_OPERATIONS or (step.op == "load" and kernel.operands[step.value].span > 1):
                self.uniform.add(number)
                by_block.add(number)
            elif step.op not in ("load", "position") and self.uniform.issuperset(step.args):
                self.uniform.add(number)
                by_block.update([number] if by_block.intersection(step.args) else ())
        conditions = {
            step.args[0]
            for number, step in enumerate(code)
            if step.op == "where" and step.args[0] in by_block and number not in self.uniform
        }
        self.choices = [
            number for number, step in enumerate(code) if step.op == "where" and step.args[0] in conditions
        ]
        # By instruction: the condition and the side that alone need it. None stands for any other use.
        users: dict[int, set[tuple[int, int] | None]] = {number: set() for number in range(len(code))}
        self.in_arms: dict[int, int] = {}
        for number, step in reversed(list(enumerate(code))):
            arm = (
                next(iter(users[number]))
                if len(users[number]) == 1 and step.args and number not in self.choices
                else None
            )
            if arm:
                self.in_arms[number] = arm[0]
            for place, arg in enumerate(step.args):
                users[arg].add((step.args[0], place) if number in self.choices and place else arm)

    def needed_before(self, condition: int) -> list[int]:
        """What a branch's two sides take from outside it."""
        inside = [number for number, own in self.in_arms.items() if own == condition]
        inside += [number for number in self.choices if self._code[number].args[0] == condition]
        return sorted({arg for number in inside for arg in self._code[number].args} - set(inside))
