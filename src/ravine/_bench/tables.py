"""The benchmark's rows, for a terminal."""

from collections.abc import Sequence

from rich.table import Table

from ravine._bench.peers import peer_named
from ravine._bench.run import Row
from ravine._bench.sharded import ShardedRow


def _table(caption: str, *figures: str) -> Table:
    table = Table(caption=caption)
    table.add_column("Step", no_wrap=True)
    for heading in figures:
        table.add_column(heading, justify="right")
    return table


def _peer(row: Row, label: str) -> str:
    first = f", first step {row.peers_first_step[label]:.0f} s" if peer_named(label).compiled else ""
    return f"{label} {row.peers[label] / row.t:.2f} T{first}"


def step_table(rows: Sequence[Row]) -> Table:
    caption = "T: torch's fused AdamW on fp32 weights of the same shapes, timed in turn"
    table = _table(caption, "ms", "T", "Share of bandwidth", "State, bytes/param")
    table.add_column("Peers")
    for row in rows:
        share = f"{row.floor / row.kernel:.0%}"
        table.add_row(
            row.case,
            f"{1e3 * row.seconds:.2f}",
            f"{row.seconds / row.t:.2f}",
            f"{1e6 * row.host / row.tensors:.1f} µs/tensor" if row.shapes.startswith("host") else share,
            f"{row.state_bytes / row.weights:.2f}",
            "\n".join(
                [*(_peer(row, label) for label in row.peers), *map("{} fails".format, row.failed_peers)]
            ),
        )
    return table


def sharded_table(rows: Sequence[ShardedRow]) -> Table:
    caption = "Ratio: the sharded step less its all-reduces, over the same local tensors unsharded"
    table = _table(caption, "Sharded, ms", "Unsharded, ms", "All-reduces", "Their ms", "Ratio")
    for row in rows:
        sharded, local, sent = (f"{1e3 * each:.1f}" for each in (row.seconds, row.local, row.collectives))
        ratio = (row.seconds - row.collectives) / row.local
        table.add_row(row.case, sharded, local, str(row.all_reduces), sent, f"{ratio:.2f}")
    return table
