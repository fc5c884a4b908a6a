"""Counts the kernels that a compiled forward pass launches for each layer."""

import re
from collections.abc import Sequence

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = .*? ([\w-]+)\((.*)", re.MULTILINE)
_LAUNCH_NOTHING = ("parameter", "constant", "bitcast", "get-tuple-element", "tuple")


def launches_per_layer(hlo: str, weight_names: Sequence[str]) -> int:
    """Takes the text of an optimised forward pass, and the names of its weights in the order of its arguments.

    It counts from the end of the first layer to the end of the last, which leaves out the work that all layers share. A
    layer ends with the last launch that reads one of its weights. A loop counts as one launch.
    """
    layer_of_array: dict[str, int] = {}
    last_launch_of_layer: dict[int, int] = {}
    num_launches = 0
    for name, operation, rest in _INSTRUCTION.findall(hlo[hlo.index("\nENTRY ") :]):
        operands = re.findall(r"%([\w.-]+)", rest.partition(")")[0])
        layers = [layer_of_array[operand] for operand in operands if operand in layer_of_array]
        if operation == "parameter":
            weight = re.search(r'op_name="weights\[(\d+)\]"', rest)
            layer = weight and re.match(r"layers\.(\d+)\.", weight_names[int(weight[1])])
            if layer:
                layer_of_array[name] = int(layer[1])
        elif operation == "bitcast" and layers:
            layer_of_array[name] = layers[0]
        elif operation not in _LAUNCH_NOTHING and not operation.endswith("-done"):
            num_launches += 1
            last_launch_of_layer |= dict.fromkeys(layers, num_launches)

    ends = sorted(last_launch_of_layer.values())
    if len(ends) == 1:  # With one layer, its own launches cannot be told from the shared ones.
        return ends[0]
    return round((ends[-1] - ends[0]) / (len(ends) - 1))
