"""ModelOpt's ignore patterns."""


def matches(pattern: str, name: str) -> bool:
    """Whether `pattern` covers the whole of `name`. Only `*` is special, and it crosses dots."""
    if "*" not in pattern:
        return pattern == name
    if not name.startswith(pattern[: pattern.index("*")]):
        return False
    first, *middle, last = pattern.split("*")
    position = len(first)
    for part in middle:
        position = name.find(part, position)
        if position < 0:
            return False
        position += len(part)
    return name[position:].endswith(last)
