"""Keeps on disk what grows with a batch job: the custom ids so far, and results that wait for an earlier line."""

import hashlib
import sqlite3
from typing import NamedTuple


class EncodedResult(NamedTuple):
    line: bytes
    failed: bool


class Scratch:
    """A temporary SQLite database. It has a small cache in memory, and its file goes when the process ends."""

    def __init__(self, folder: str | None) -> None:
        self._database = sqlite3.connect("", isolation_level=None)
        if folder:
            quoted = folder.replace("'", "''")
            self._database.execute(f"PRAGMA temp_store_directory = '{quoted}'")
        self._database.execute("PRAGMA journal_mode = OFF")
        self._database.execute("CREATE TABLE ids (digest BLOB PRIMARY KEY, line_number INTEGER) WITHOUT ROWID")
        self._database.execute("CREATE TABLE held (position INTEGER PRIMARY KEY, line BLOB, failed INTEGER)")

    def first_use(self, custom_id: str, line_number: int) -> int:
        """Notes that this line has this id, and returns the number of the first line that has."""
        digest = hashlib.blake2b(custom_id.encode(), digest_size=16).digest()
        if self._database.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (digest, line_number)).rowcount:
            return line_number
        [first] = self._database.execute("SELECT line_number FROM ids WHERE digest = ?", (digest,)).fetchone()
        return int(first)

    def hold(self, position: int, result: EncodedResult) -> None:
        self._database.execute("INSERT INTO held VALUES (?, ?, ?)", (position, *result))

    def take(self, position: int) -> EncodedResult | None:
        row = self._database.execute("SELECT line, failed FROM held WHERE position = ?", (position,)).fetchone()
        if row is None:
            return None
        self._database.execute("DELETE FROM held WHERE position = ?", (position,))
        return EncodedResult(row[0], bool(row[1]))

    def close(self) -> None:
        self._database.close()
