"""Whether a log's input counts include its cache counts. OpenAI's do and Anthropic's do not, under like names."""

import re
from collections.abc import Iterator
from typing import Literal

import numpy as np
import pyarrow as pa

from fleetmeter_core.text import spelling
from fleetmeter_producers.imports.fields import LINE, FieldReader
from fleetmeter_producers.imports.source import Source

CacheCounts = Literal["included", "apart"]

# Other tools' names, which do not say whether the input includes them.
ALIASES = {
    "cached_tokens": (
        *("cache_read_input_tokens", "cache_read_tokens", "cached_input_tokens", "input_cached_tokens"),
        *("prompt_cache_hit_tokens", "input_tokens_cache_read", "cached_content_token_count"),
    ),
    "cache_write_tokens": (
        *("cache_creation_input_tokens", "cache_creation_tokens", "cache_write_input_tokens"),
        "input_tokens_cache_write",
    ),
}
_CACHE_COUNT = re.compile(
    r"(?!.*(cost|price|rate|usd|miss|nocache|uncached))(.*cache.*(token|read|writ|creat)|.*token.*cache|cached$)"
)
_REMEDY = "Give --cache apart if the input leaves the cache out, or --cache included if it holds it."


class CacheColumns:
    def __init__(self, source: Source, reader: FieldReader, counts: CacheCounts | None) -> None:
        self._source, self._counts = source, counts
        self.names = [name for name in ALIASES if name in reader.names] if "input_tokens" in reader.names else []
        columns = {name: reader.column_of(name) or "" for name in ALIASES}
        self.foreign = {
            name: column
            for name, column in columns.items()
            if spelling(column.rpartition(".")[2]) in map(spelling, ALIASES[name])
        }
        self._unread = [name for name in reader.unread_columns if _CACHE_COUNT.match(spelling(name))]
        self.excess_line: int | None = None
        self._some_fit = False

    @property
    def notes(self) -> Iterator[str]:
        if self.excess_line:
            yield "If the input leaves the cache out, import it with --cache apart."
        if self._unread:
            yield (
                f"{self._unread[0]} was not read, so the cost may be wrong. If it counts tokens, undo this and give "
                "--map cached_tokens=COLUMN or --map cache_write_tokens=COLUMN, with --cache."
            )

    @property
    def input_sql(self) -> str:
        added = [f"coalesce({name}, 0)" for name in self.names if self._counts == "apart"]
        return " + ".join(["input_tokens", *added])

    def check(self, rows: pa.Table) -> None:
        """Stop where nobody has said which it is, and a row might be stored with the wrong reading."""
        if self._counts or not self.names:
            return
        counts = {name: np.asarray(rows[name].fill_null(0)) for name in self.names}
        for name, column in self.foreign.items():
            if counts[name].any():
                raise self._source.refusal(f"some logs count {column} in the input, and others do not. {_REMEDY}")
        cache = np.sum(list(counts.values()), axis=0) * np.asarray(rows["input_tokens"].is_valid())
        exceeds = cache > np.asarray(rows["input_tokens"].fill_null(0))
        if self.excess_line is None and exceeds.any():
            self.excess_line = rows[LINE][int(exceeds.argmax())].as_py()
        # Rows with an excess are rejected by name, so they alone mislead nobody.
        self._some_fit |= bool(((cache > 0) & ~exceeds).any())
        if self.excess_line and self._some_fit:
            raise self._source.refusal(f"line {self.excess_line} has more cached tokens than input tokens. {_REMEDY}")
