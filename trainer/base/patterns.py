"""The patterns by which flags and tasks choose layers and variables. `*` and `?` are wildcards."""

import fnmatch


def matches(pattern: str, *names: str) -> bool:
    """Whether the pattern is the whole of one of these names."""
    return any(fnmatch.fnmatchcase(name, pattern) for name in names)


def matches_within(pattern: str, path: str) -> bool:
    """Whether the pattern is some consecutive parts of a path such as `block2/attention/query`."""
    return matches(f"*/{pattern}/*", f"/{path}/")
