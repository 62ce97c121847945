"""Images in chat, for SmolVLM and Idefics3: an image is tiles, and a tile is a run of tokens."""

import bisect
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL.Image import Image

from wasmllm.errors import ErrorKind, InferenceError, ModelError
from wasmllm.runners.protocol import Step
from wasmllm.runners.torch.decoder import Decoder, end_of
from wasmllm.store.directory import ModelDirectory
from wasmllm.store.files import REFETCH, one_line
from wasmllm.text.images import MAX_IMAGES

VISION_TYPES = ("idefics3", "smolvlm")

_IMAGE = "<image>"
_BORDER = "<fake_token_around_image>"

Tile = NDArray[np.uint8]
"""[3, size, size]. A request may wait in a queue, so its pixels stay bytes until they are used."""


@dataclass(eq=False)
class Pictures:
    tiles: list[Tile]
    positions: list[int]
    """Where in the prompt the tiles' tokens are."""
    digest: bytes
    features: dict[int, torch.Tensor] = field(default_factory=dict)


class ImageReader:
    def __init__(self, directory: ModelDirectory, config: Any) -> None:
        settings = directory.settings("processor_config.json").get("image_processor")
        if not (settings := settings or directory.settings("preprocessor_config.json")):
            raise ModelError(f"{directory.path} has no preprocessor_config.json; {REFETCH}")
        try:
            # The Pillow form of the processor, as the other needs torchvision.
            self._processor = transformers.Idefics3ImageProcessorPil.from_dict(settings)
            self._tile_size: int = self._processor.max_image_size["longest_edge"]
            self._longest_edge: int = self._processor.size["longest_edge"]
        except Exception as error:
            raise ModelError(
                f"the image settings in {directory.path} are wrong ({one_line(error)}); {REFETCH}"
            ) from None
        patches = self._tile_size // config.vision_config.patch_size
        self.tile_tokens: int = patches**2 // config.scale_factor**2
        self._token_id: int = config.image_token_id

    def read(
        self, text: str, images: Sequence[bytes], decode: Callable[[bytes, int], Image]
    ) -> tuple[str, list[Tile]]:
        """Cut the images into tiles, and lay those out in the text in place of each <image>."""
        if len(images) > MAX_IMAGES:
            raise InferenceError(
                ErrorKind.TOO_LONG,
                f"the chat has {len(images)} images, and the limit is {MAX_IMAGES}; send fewer",
            )
        text, *following = text.split(_IMAGE)
        if len(following) != len(images):
            raise InferenceError(
                ErrorKind.INVALID_INPUT,
                "the model's chat template leaves out an image; put images in user messages",
            )
        tiles: list[Tile] = []
        for data, rest in zip(images, following, strict=True):
            cut = self._cut(decode(data, self._longest_edge))
            tiles += cut["pixel_values"][0]
            text += self._layout(int(cut["rows"][0][0]), int(cut["cols"][0][0])) + rest
        return text, tiles

    def attach(self, tokens: Sequence[int], tiles: list[Tile]) -> Pictures:
        digest = hashlib.sha256()
        for tile in tiles:
            digest.update(tile.tobytes())
        positions = [position for position, id in enumerate(tokens) if id == self._token_id]
        return Pictures(tiles, positions, digest.digest())

    def pixels(self, tile: Tile) -> torch.Tensor:
        processor, values = self._processor, torch.tensor(tile).float()
        if processor.do_rescale:
            values *= processor.rescale_factor
        if processor.do_normalize:
            values -= torch.tensor(processor.image_mean).view(-1, 1, 1)
            values /= torch.tensor(processor.image_std).view(-1, 1, 1)
        return values

    def _cut(self, image: Image) -> Any:
        # The processor would blow any image up to its largest grid: many times the work, for no
        # more detail. So it gets only the tiles that the image fills.
        filled = math.ceil(max(image.size) / self._tile_size) * self._tile_size
        return self._processor(
            images=[[image]],
            size={"longest_edge": min(filled, self._longest_edge)},
            do_rescale=False,
            do_normalize=False,
            do_pad=False,
            return_row_col_info=True,
        )

    def _layout(self, rows: int, columns: int) -> str:
        tile = _IMAGE * self.tile_tokens
        grid = "".join(
            "".join(f"{_BORDER}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1))
            + "\n"
            for row in range(1, rows + 1)
        )
        whole = f"{_BORDER}<global-img>{tile}{_BORDER}"
        return f"{grid}\n{whole}" if grid else whole


class VisionDecoder(Decoder):
    """Encodes a tile when prefill reaches it, so that a large image is spread over many steps."""

    def __init__(self, module: Any, reader: ImageReader) -> None:
        self._reader = reader
        super().__init__(module)

    def _inputs(self, steps: Sequence[Step]) -> dict[str, Any]:
        embeddings = self.module.get_input_embeddings()(self._token_ids(steps))
        for row, step in zip(embeddings, steps, strict=True):
            if isinstance(pictures := step.attachment, Pictures):
                first = bisect.bisect_left(pictures.positions, step.start)
                for index in range(first, bisect.bisect_left(pictures.positions, end_of(step))):
                    tile, offset = divmod(index, self._reader.tile_tokens)
                    from_right = pictures.positions[index] - end_of(step)
                    row[from_right] = self._features(pictures, tile, step.adapter)[offset]
        return {"inputs_embeds": embeddings, "attention_mask": self._mask(steps)}

    def _features(self, pictures: Pictures, tile: int, adapter: str | None) -> torch.Tensor:
        if tile not in pictures.features:
            pixels = self._reader.pixels(pictures.tiles[tile]).to(self.device)
            with self.adapters.applying([adapter]):
                output = self.module.model.get_image_features(pixels[None, None], return_dict=True)
            pictures.features[tile] = output.pooler_output[0]
        return pictures.features[tile]
