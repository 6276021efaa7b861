"""A direction as a cell of a result's table."""

from tl_window.core.directions import Direction
from tl_window.core.hook_names import hook_leaving

Cell = list[float] | dict[str, list[float]]


def as_cell(direction: Direction) -> Cell:
    """Its one vector, or its several by hook name."""
    if len(direction.vectors) == 1:
        return direction.vector.tolist()
    return {hook_leaving(layer): vector.tolist() for layer, vector in direction.vectors.items()}


def direction_in(name: str, layer: int, cell: Cell) -> Direction:
    """The direction that a table has under this `name` and `layer`."""
    vectors = cell if isinstance(cell, dict) else {hook_leaving(layer): cell}
    return Direction(vectors, name=name.partition("/")[2])
