"""Reads the values of options. argparse reports what these refuse."""

import math
import re
from argparse import ArgumentTypeError


def positive(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) > 0):
        raise ArgumentTypeError(f"expected a positive integer, found {text!r}")
    return int(text)


def whole(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise ArgumentTypeError(f"expected a whole number from 0 up, found {text!r}")
    return int(text)


def count_or_share(text: str) -> int | float:
    return int(text) if text.isascii() and text.isdigit() else number(text)


def size(text: str) -> tuple[int, int, int | None]:
    """Width, height and frames."""
    if not (
        found := re.fullmatch(r"([1-9][0-9]{0,4})x([1-9][0-9]{0,4})(?:x([1-9][0-9]{0,4}))?", text.lower())
    ):
        raise ArgumentTypeError(
            f"expected WIDTHxHEIGHT or WIDTHxHEIGHTxFRAMES, such as 832x480x81, found {text!r}"
        )
    return int(found[1]), int(found[2]), int(found[3]) if found[3] else None


def gigabytes(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or math.isinf(float(text)):
        raise ArgumentTypeError(f"expected a number of gigabytes, found {text!r}")
    return float(text)


def number(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ArgumentTypeError(f"expected a finite number, found {text!r}")
    return value


def seed(text: str) -> int:
    if not -(2**63) <= (value := int(text)) < 2**64:
        raise ArgumentTypeError(f"expected an integer that fits 64 bits, found {text!r}")
    return value


def prompt(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ArgumentTypeError("it has bytes that are not text in this terminal's encoding") from None
    return text


def named(text: str) -> tuple[str, str]:
    name, _, value = prompt(text).partition("=")
    if not (name.isidentifier() and value):
        raise ArgumentTypeError(f"expected NAME=VALUE, such as pose_video=pose.mp4, found {text!r}")
    return name, value


def lora(text: str) -> tuple[str, float]:
    """FILE or FILE:STRENGTH. The file's name may hold colons too."""
    source, _, tail = text.rpartition(":")
    try:
        strength = float(tail)
    except ValueError:
        return text, 1.0
    if not (source and math.isfinite(strength)):
        raise ArgumentTypeError(f"{text!r} is not FILE or FILE:STRENGTH")
    return source, strength
