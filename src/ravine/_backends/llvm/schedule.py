"""Says where in the inner loops each instruction goes.

A block's maximum takes long to arrive, and one block's scale would fill a single lane. So the work on a group
of blocks takes turns: their scales as one vector, then a loop over their elements, then their maxima and new
scales as one vector, and so on.
"""

from ravine._compiler.kernel import BLOCK_OPERATIONS, Kernel, Level

BEFORE_THE_LOOPS = -1


class Schedule:
    def __init__(self, kernel: Kernel) -> None:
        code, self.levels = kernel.instructions, list[Level]()
        # By instruction. Even phases work on blocks, and odd ones on elements.
        self.phases: list[int] = []
        users: list[list[tuple[int, int]]] = [[] for _ in code]  # and which of their arguments it is
        for number, step in enumerate(code):
            self.levels.append(level := kernel.level_of(step, self.levels))
            ready = max(0, 0, *(self.phases[arg] + (step.op in BLOCK_OPERATIONS) for arg in step.args))
            parity = int(level is Level.ELEMENT)
            self.phases.append(BEFORE_THE_LOOPS if level is Level.ROW else ready + (ready + parity) % 2)
            for place, arg in enumerate(step.args):
                users[arg].append((number, place))
        # A choice that a whole block makes alike is a branch, so only one side is worked out.
        choices = {number: step.args[0] for number, step in enumerate(code) if step.op == "where"}
        by_block = (number for number, condition in choices.items() if self.levels[condition] is Level.BLOCK)
        self.branches = {number for number in by_block if self.levels[number] is Level.ELEMENT}
        self.sides: dict[int, tuple[int, int]] = {}  # of the instructions that one side alone needs
        for number, step in reversed(list(enumerate(code))):
            if self.levels[number] is not Level.ELEMENT or not (step.args and users[number]):
                continue
            sides = {use if use[0] in self.branches else self.sides.get(use[0]) for use in users[number]}
            if len(sides) == 1 and (side := sides.pop()):
                self.sides[number] = side
            # What has one input can wait for its users, at no cost in values that pass between phases.
            if number in self.sides or sum(self.levels[arg] is Level.ELEMENT for arg in step.args) == 1:
                self.phases[number] = min(self.phases[user] - 1 | 1 for user, _ in users[number])
