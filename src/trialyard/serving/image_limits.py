"""Checks a request's images by their headers, before any pixel is decoded."""

import io
from collections.abc import Sequence

from PIL import Image

from trialyard.core.errors import InputError
from trialyard.data.image_files import SUFFIXES, UNREADABLE
from trialyard.data.sheets.cell_text import quoted
from trialyard.serving import limits


def decoding_groups(uploads: Sequence[tuple[str, bytes]], is_resized: bool) -> list[list[int]]:
    """Return the images' places, in groups that are small enough to decode at once."""
    costs = [_cost(name, content, is_resized) for name, content in uploads]
    if sum(costs) > limits.MOST_REQUEST_PIXELS:
        most = limits.MOST_REQUEST_PIXELS
        raise InputError(f"the images have over {most:,} pixels in all; send them in parts")
    groups, room = list[list[int]](), -1
    for at, cost in enumerate(costs):
        if cost > room:
            groups.append([])
            room = limits.MOST_PIXELS
        groups[-1].append(at)
        room -= cost
    return groups


def _cost(name: str, content: bytes, is_resized: bool) -> int:
    """The pixels that an image counts as. It is refused if they are too many."""
    known = Image.registered_extensions()
    # Pillow knows further formats, and hands some of them to other programs.
    formats = [known[one] for one in SUFFIXES if one in known]
    most = limits.MOST_PIXELS if is_resized else limits.MOST_UNRESIZED_PIXELS
    try:
        with Image.open(io.BytesIO(content), formats=formats) as image:
            factor = limits.JPEG_FACTOR if is_resized and image.format in ("JPEG", "MPO") else 1
            most *= factor
            if image.width * image.height <= most:
                return image.width * image.height // factor
    except Image.DecompressionBombError:
        raise InputError(f"the image {quoted(name)} has too many pixels; scale it down") from None
    except UNREADABLE:
        raise InputError(f"{quoted(name)} is no image of a known format") from None
    raise InputError(f"the image {quoted(name)} has over {most:,} pixels; scale it down")
