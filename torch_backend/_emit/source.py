"""Emitted text, named by its content."""

import hashlib
from dataclasses import dataclass

ENTRY = "RESTRIDE_KERNEL"


@dataclass(frozen=True)
class Source:
    """One kernel's text. Every global name in it starts with `name`, so several can share a file."""

    name: str
    text: str

    @staticmethod
    def named_by_content(text: str) -> "Source":
        """Replace the placeholder `ENTRY` by a hash, so that equal kernels are built once."""
        name = "k" + hashlib.sha256(text.encode()).hexdigest()[:24]
        return Source(name, text.replace(ENTRY, name))
