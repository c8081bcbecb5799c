"""The passes that every net goes through, before its precision is chosen."""

from collections.abc import Callable

from patcher.net.grids import put_coordinates_first
from patcher.net.net import Net

PASSES: list[Callable[[Net], Net]] = [put_coordinates_first]


def optimise(net: Net) -> Net:
    for change in PASSES:
        net = change(net)
    return net
