"""The two ways in which checkpoints hold a layer's experts."""

from wasmllm.runners.native.checkpoint import Checkpoint, split
from wasmllm.runners.native.graph import Expert


def read_experts(
    checkpoint: Checkpoint, at: str, count: int, hidden: int, inner: int
) -> list[Expert]:
    """`at` names the module, which holds a router beside them."""
    for first, second in (
        ("experts.gate_up_proj", "experts.down_proj"),
        ("input_linear.weight", "output_linear.weight"),
    ):
        if f"{at}.{first}" in checkpoint:
            halves = split(checkpoint.tensor(f"{at}.{first}", count, 2 * inner, hidden), 2 * count)
            downs = split(checkpoint.tensor(f"{at}.{second}", count, hidden, inner), count)
            return list(map(Expert, halves[::2], halves[1::2], downs))
    numbered = f"{at}.experts.0.w1.weight" in checkpoint
    gate, up, down = ("w1", "w3", "w2") if numbered else ("gate_proj", "up_proj", "down_proj")
    return [
        Expert(
            checkpoint.tensor(f"{at}.experts.{index}.{gate}.weight", inner, hidden),
            checkpoint.tensor(f"{at}.experts.{index}.{up}.weight", inner, hidden),
            checkpoint.tensor(f"{at}.experts.{index}.{down}.weight", hidden, inner),
        )
        for index in range(count)
    ]
