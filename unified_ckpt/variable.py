"""The text of the environment variable. Python's start-up imports this, so it needs only the standard library."""

from urllib.parse import quote, unquote

NAME = "UNIFIED_CHECKPOINT"
# The words that pydantic takes for a bool.
ON_WORDS = ("1", "true", "yes", "on", "t", "y")
OFF_WORDS = ("0", "false", "no", "off", "f", "n")


def normalized(value: str) -> str:
    """One spelling for values that mean the same: "1", "0", or else the text without its white space."""
    word = value.strip().lower()
    if word in ON_WORDS:
        return "1"
    if word in OFF_WORDS:
        return "0"
    return "".join(value.split())


def packed(value: str) -> str:
    """For the way to another node. Launchers and shells mangle the quotes, spaces and commas of JSON."""
    value = value.strip()
    return quote(value, safe="") if value.startswith("{") else value


def unpacked(value: str) -> str:
    return unquote(value) if value.startswith(quote("{")) else value
