"""Tensors that are written once and do not depend on the tokens fed."""

from cachekit.storage.part import Part, Record, Tensors, copy_rows


class Constant(Part):
    """Its length stays 0, so cuts and slides pass it by."""

    def __init__(self, tensors: Tensors | None = None) -> None:
        super().__init__()
        self.hold(tensors or {})

    def hold(self, tensors: Tensors) -> None:
        self.tensors = tensors
        self.origins = list(range(self.rows or 0))  # rows with the same origin are equal

    def select(self, rows: list[int]) -> None:
        # Beams of one input trade places on every step, and have the same data here.
        if (origins := [self.origins[row] for row in rows]) != self.origins:
            super().select(rows)
            self.origins = origins

    def record(self, ahead: float | None = None, rows: list[int] | None = None) -> Record:
        return Record(0, None if self.tensors and ahead is not None else copy_rows(self.tensors, rows))

    def restore(self, record: Record) -> None:
        if record.tensors is not None:
            self.hold(copy_rows(record.tensors, None))

    def reach(self, length: int) -> int:
        return length

    def cut(self, length: int) -> None:
        """There is nothing to cut."""

    def fits(self, record: Record) -> bool:
        return not record.length and (record.tensors or {}).keys() in ({"keys", "values"}, set())
