"""AdamS (Zhang et al., 2025, arXiv 2505.16363), which ravine does not ship, on the demo's model.

It divides by the momentum's own square, and so keeps one state where Adam keeps two.

    python examples/adams.py
"""

import ravine
from ravine import rules


def adams(
    x,
    update,
    betas=rules.option((0.9, 0.95), "The momentum's decay rate, and its share of the divisor.", "[0, 1)"),
    eps=rules.option(1e-8, "Added to the root.", "(0, inf)"),
):
    squares = rules.average(x.state("exp_avg") ** 2, update**2, betas[1])
    return x.average("exp_avg", update, betas[0]) / (rules.sqrt(squares) + eps)


AdamS = rules.optimizer("AdamS", adams, names="adams", kind="adam")

if __name__ == "__main__":
    ravine.testing.check(AdamS)
    print(ravine.compare(["adams", "adams8bit"]))
