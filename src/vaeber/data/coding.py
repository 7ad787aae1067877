"""Which columns of a table are read as categories."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from vaeber.data.frames import Kind
from vaeber.data.labels import name_key
from vaeber.data.text import Vocabulary


@dataclass
class Coding:
    """Columns count by their place among those that are read."""

    vocabularies: dict[int, Vocabulary] = field(default_factory=dict)
    unread: dict[int, str] = field(default_factory=dict)
    """Those that come as NaN, each with the reason."""
    settled: bool = True
    """False until the first table has decided both."""
    categories: Collection[str] = ()
    """The `name_key`s of columns that are categories whatever they hold."""
    ignored: Collection[str] = ()
    numbers: Collection[str] = ()
    """Likewise of those that must be numbers."""

    def settle(self, names: Sequence[str], kind_of: Callable[[int], Kind]) -> None:
        for at, name in enumerate(() if self.settled else map(name_key, names)):
            if name in self.ignored:
                self.unread[at] = "on request"
            elif name in self.numbers:
                continue
            elif name in self.categories or (kind := kind_of(at)) == "text":
                self.vocabularies[at] = Vocabulary()
            elif kind != "numbers":
                self.unread[at] = kind
        self.settled = True

    def narrowed(self, kept: Sequence[int]) -> "Coding":
        own = {new: self.vocabularies[at] for new, at in enumerate(kept) if at in self.vocabularies}
        return Coding(
            own, {new: self.unread[at] for new, at in enumerate(kept) if at in self.unread}
        )

    def numeric(self, d: int) -> list[int]:
        return [at for at in range(d) if at not in self.vocabularies and at not in self.unread]
