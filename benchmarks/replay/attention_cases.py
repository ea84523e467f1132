"""The shapes at which attention is checked and timed on a card."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    name: str
    dtype: str = "bfloat16"
    batch: int = 2
    queries: int = 256
    keys: int = 256
    heads: int = 6
    key_heads: int = 6
    size: int = 64
    causal: bool = False
    mask: Sequence[int] | None = None  # its shape

    @property
    def shapes(self) -> Sequence[tuple[int, ...]]:
        """Of the upstream gradient, the query, the key and the value."""
        query = self.batch, self.queries, self.heads, self.size
        return [query] * 2 + [(self.batch, self.keys, self.key_heads, self.size)] * 2

    @property
    def scale(self) -> float:
        return self.size**-0.5


CHECKED = (
    Case("no mask"),
    Case("causal", causal=True),
    Case("float16", "float16", causal=True),
    Case("grouped heads", heads=9, key_heads=3, causal=True),
    Case("one key head", key_heads=1),
    *(Case(f"heads of {size}", size=size, causal=True) for size in (8, 40, 128, 136, 256)),
    Case("odd length", queries=197, keys=197),
    Case("odd length, causal", queries=77, keys=77, causal=True),
    Case("short", queries=6, keys=6, causal=True),
    Case("more keys", queries=64, keys=320),
    Case("more keys, causal", queries=64, keys=320, causal=True),
    Case("more queries, causal", queries=320, keys=64, causal=True),
    Case("one query", queries=1),
    Case("one key", keys=1),
    Case("padding", mask=(2, 1, 1, 256)),
    Case("padding, causal", causal=True, mask=(2, 1, 1, 256)),
    Case("padding, float16", "float16", causal=True, mask=(2, 1, 1, 256)),
    Case("padding, grouped heads", key_heads=2, causal=True, mask=(2, 1, 1, 256)),
    Case("padding, 50 positions", queries=50, keys=50, mask=(2, 1, 1, 50)),
    Case("padding, heads of 256", size=256, mask=(2, 1, 1, 256)),
    Case("one mask for all", mask=(1, 1, 256, 256)),
    Case("a mask for each head", mask=(1, 6, 256, 256)),
    Case("a mask for each score", mask=(2, 6, 256, 256)),
)
TIMED = tuple(
    Case(f"context {n:,}", batch=4, queries=n, keys=n, heads=12, key_heads=12, causal=True)
    for n in (1024, 4096, 16384)
)
