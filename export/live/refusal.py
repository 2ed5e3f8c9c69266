"""Why a live model cannot be exported."""

from ..obstacles import Obstacle


class ForwardFails(ValueError):
    """The author's code has raised an error."""


class Refusal(ValueError):
    """The model computes something that TinyLM does not."""


class WrongCall(Refusal):
    """It may only have been called in the wrong way."""


class NoLogits(WrongCall):
    """What it takes or returns does not show its logits."""


class Blocked(Refusal):
    """What it computes has a name."""

    def __init__(self, obstacle: Obstacle, detail: str = "") -> None:
        super().__init__(f"{obstacle.value}: {detail}" if detail else obstacle.value)
        self.obstacle = obstacle
        self.detail = detail


class ShortReach(Blocked):
    """Its attention looks back over fewer tokens than the window holds."""

    def __init__(self, block: int, reach: int) -> None:
        super().__init__(Obstacle.LOCAL_ATTENTION, f"in block {block}, it attends to the last {reach} tokens")
        self.reach = reach
