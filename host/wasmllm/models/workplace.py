"""Where a library works on a caller's input. A worker has a kind that bounds the work."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from PIL.Image import Image

Input = TypeVar("Input")
Model = TypeVar("Model")
Result = TypeVar("Result")


class Workplace:
    """This kind works on the caller's thread, for input that is trusted.

    Another may work in another process, so tasks are named functions that change nothing.
    """

    def read(self, task: Callable[[Model, Input], Result], model: Model, input: Input) -> Result:
        """Use the model's tokenizer or template. The task cannot count on its runner."""
        return task(model, input)

    def expect_grammar(self, input: object) -> None:
        """A call of `grammar` for this will follow."""

    def grammar(self, write: Callable[[Input], str], input: Input) -> str:
        """The source of a grammar that is safe to compile."""
        return write(input)

    def image(self, data: bytes, longest_edge: int) -> "Image":
        from wasmllm.text.images import decode_image

        return decode_image(data, longest_edge)


IN_PLACE = Workplace()
