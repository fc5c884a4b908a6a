"""Checks the arrays that a caller gives to `update_weights`, by their names, shapes and types."""

import difflib
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxserve.checkpoint.updates import UpdatableTensor, updatable_tensors
from jaxserve.frontend.inputs.served_model import ServedModel
from jaxserve.models.tensor_names import for_all_experts, stored_name
from jaxserve_client.checks import wrong_value
from jaxserve_client.errors import InvalidRequestError

_FLOAT_TYPES = ("bfloat16", "float16", "float32", "float64")


class ArrayChecker:
    def __init__(self, model: ServedModel, dtype: str) -> None:
        """`dtype` is the type that the engine computes in."""
        self._model = model.model_config
        self.tensors = updatable_tensors(self._model, model.tensors, dtype)
        spec = self._model.spec
        self._embedding = stored_name(self._model.stored_tensors, f"{spec.embedding}.weight")
        self._head = f"{spec.head_module}.weight"

    def check(self, weights: Any) -> dict[str, Any]:
        """Returns the arrays that the model uses, or raises InvalidRequestError."""
        if not isinstance(weights, Mapping):
            raise wrong_value("weights", "a dict from the checkpoint's names to arrays", weights)
        spec = self._model.spec
        used = {}
        for name, array in weights.items():
            if not isinstance(name, str):
                raise wrong_value("weights", "a dict whose keys are the checkpoint's names", name)
            if name in self.tensors:
                _check_array(name, array, self.tensors[name])
                used[name] = array
            elif spec.ignores(name):
                continue
            elif spec.own_name(name) == self._head and spec.tie_word_embeddings:
                self._check_tied_head(name, array, weights.get(self._embedding))
            else:
                raise self._unknown_name(name)
        return used

    def _check_tied_head(self, name: str, head: Any, embedding: Any) -> None:
        """A state dict has a tied matrix under both of its names."""
        if head is not embedding and not np.array_equal(head, embedding):
            raise _refusal(f"{name} is tied to {self._embedding}, so give only that one, or both with equal values")

    def _unknown_name(self, name: str) -> InvalidRequestError:
        module, _, field = for_all_experts(self._model.spec.own_name(name)).rpartition(".")
        if module in self._model.weight_format.schemes and field != "bias":
            fix = "start from a plain checkpoint, which --quantization int8 or fp8 quantises with every update"
            return _refusal(f"{name} belongs to a matrix that is stored quantised; {fix}")
        similar = difflib.get_close_matches(name[:200], self.tensors, n=1)
        hint = f"did you mean {similar[0]}?" if similar else f"its names are like {next(iter(self.tensors))}"
        return _refusal(f"the model has no tensor {name[:200]!r}; {hint}")


def _check_array(name: str, array: Any, wanted: UpdatableTensor) -> None:
    dtype = getattr(array, "dtype", None)
    if not isinstance(dtype, np.dtype):
        raise _refusal(f"{name} must be a NumPy or JAX array, not a {type(array).__name__}")
    if dtype.name not in _FLOAT_TYPES:
        raise _refusal(f"{name} has the type {dtype.name}, but must have one of {', '.join(_FLOAT_TYPES)}")
    shape = tuple(array.shape)
    if shape != wanted.shape:
        hint = "; a Flax kernel has to be transposed" if shape == wanted.shape[::-1] else ""
        raise _refusal(f"{name} has the shape {list(shape)}, but the model's is {list(wanted.shape)}{hint}")


def _refusal(problem: str) -> InvalidRequestError:
    return InvalidRequestError(problem, "weights")
