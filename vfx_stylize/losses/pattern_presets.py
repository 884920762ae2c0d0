"""Named channels of Inception v3, for the `pattern` setting. Importing this module does not import PyTorch."""

import re
from dataclasses import dataclass

from vfx_stylize.errors import SettingsError

LAYER_CHANNEL_COUNTS = {"Mixed_5b": 256, "Mixed_5c": 288, "Mixed_5d": 288}
LAYER_CHANNEL_COUNTS |= {f"Mixed_6{letter}": 768 for letter in "abcde"}


@dataclass(frozen=True)
class Pattern:
    layer: str
    channel: int
    description: str = ""


PATTERN_PRESETS: dict[str, Pattern] = {
    "net": Pattern("Mixed_5d", 48, "Thin bright threads round small holes"),
    "cumulus": Pattern("Mixed_5d", 132, "Heaped puffs, lit from above"),
    "beads": Pattern("Mixed_6b", 750, "Separate round drops"),
    "ribbons": Pattern("Mixed_6b", 380, "Bands that snake upward"),
    "curls": Pattern("Mixed_6c", 630, "Interlocking crescents"),
    "crystals": Pattern("Mixed_6c", 640, "Sharp, folded triangles"),
    "feathers": Pattern("Mixed_6d", 721, "Drooping layers with bright tips"),
    "sparks": Pattern("Mixed_6d", 602, "Needles that burst from points"),
}


def parse_pattern(text: str) -> Pattern:
    """Parse a preset's name, or LAYER:CHANNEL."""
    if text in PATTERN_PRESETS:
        return PATTERN_PRESETS[text]
    if not (match := re.fullmatch(r"(\w+):(-?[0-9]{1,9})", text)):
        remedy = f"Use one of {', '.join(PATTERN_PRESETS)}, or LAYER:CHANNEL, such as Mixed_6b:25"
        raise SettingsError("pattern", f"there is no pattern {text!r}", remedy)
    layer, channel = match[1], int(match[2])
    if layer not in LAYER_CHANNEL_COUNTS:
        raise SettingsError("pattern", f"there is no layer {layer!r}", f"Use one of {', '.join(LAYER_CHANNEL_COUNTS)}")
    if not 0 <= channel < LAYER_CHANNEL_COUNTS[layer]:
        remedy = f"Use a channel from 0 to {LAYER_CHANNEL_COUNTS[layer] - 1}"
        raise SettingsError("pattern", f"{layer} has no channel {channel}", remedy)
    return Pattern(layer, channel)
