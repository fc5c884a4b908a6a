"""Chooses the kernels, for `serve` and `doctor` alike. One of ours serves only after it has passed a self-test."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.ipc.messages import Notice, Progress
from jaxserve.layers.runtime import Kernels, kernel_shapes
from jaxserve.models.attention import LocalAttention
from jaxserve.models.model_config import ModelConfig
from jaxserve_kernels import matmul
from jaxserve_kernels.attention import backends as attention_backends
from jaxserve_kernels.attention import check as attention_check
from jaxserve_kernels.attention.paged import AttentionShape
from jaxserve_kernels.delta_net import backends as delta_net_backends
from jaxserve_kernels.delta_net import check as delta_net_check
from jaxserve_kernels.delta_net.shapes import DeltaNetShape
from jaxserve_kernels.grouped import backends as grouped_backends
from jaxserve_kernels.grouped import check as grouped_check
from jaxserve_kernels.grouped.shapes import StackShape
from jaxserve_kernels.native import check as native_check
from jaxserve_kernels.native.calls import NativeGroupedMatmul, NativeMatmul, NativeRowwise
from jaxserve_kernels.quantised import backends as quantised_backends
from jaxserve_kernels.quantised import check as quantised_check
from jaxserve_kernels.quantised.weight_layout import COLUMN_BLOCK, PackedShape
from jaxserve_kernels.target import KernelTarget, native_unsupported_reason, pallas_unsupported_reason

KERNEL_DEADLINE = 180.0  # With its compile. A kernel that waits on a barrier which never fires hangs for good.

# The flag that chooses each kind of kernel.
_FLAGS = {"attention": "--attention-backend", "delta-net": "--attention-backend", "linear": "--linear-backend"}

Notify = Callable[[Notice | Progress], None]


class KernelFailed(StartupError):
    """A kernel gave wrong results in its self-test, or raised."""

    def __init__(self, backend: str, kind: str, fault: str) -> None:
        super().__init__(fault, f"{_FLAGS[kind]} xla")
        self.kernel = f"{backend} {kind}"


class _Matrices(NamedTuple):
    """The shapes of a device's matrices that a GPU's library cannot multiply."""

    packed: set[PackedShape]
    stacks: set[StackShape]  # Those of experts.


@dataclass
class ChosenBackends:
    attention: dict[LocalAttention, str] = field(default_factory=dict)
    delta_net: dict[DeltaNetShape, str] = field(default_factory=dict)
    linear: str = "xla"
    disabled: list[str] = field(default_factory=list)  # Kernels that failed their self-test in an earlier engine.

    @property
    def attention_names(self) -> str:
        return "+".join(sorted({*self.attention.values(), *self.delta_net.values()}))

    def load(self, target: KernelTarget, dtype: str) -> Kernels:
        plain_matmul: matmul.Matmul
        if self.linear == "native":
            plain_matmul = NativeMatmul(few_rows_only=target.matrix_unit)
        elif target.capability is None:
            plain_matmul = matmul.on_cpu
        else:
            plain_matmul = matmul.on_gpu
        attention = {shape: attention_backends.load(name, target) for shape, name in self.attention.items()}
        quantised = quantised_backends.load(self.linear, target, dtype)
        delta_net = {shape: delta_net_backends.load(name, target) for shape, name in self.delta_net.items()}
        return Kernels(plain_matmul, attention, quantised, grouped_backends.load(self.linear, target), delta_net)


def choose_backends(
    config: Config,
    model: ModelConfig,
    dtype: str,
    target: KernelTarget,
    disabled_kernels: Mapping[str, str],
    notify: Notify,
    *,
    self_test: bool = True,
) -> ChosenBackends:
    """Chooses a backend for each distinct shape of attention and of delta-net, and one for the linear layers.

    `disabled_kernels` says how kernels failed in an earlier engine. If one fails now, this raises KernelFailed: it may
    have corrupted the CUDA context, so its replacement has to serve from a new process.
    """
    chooser = _Chooser(target, disabled_kernels, notify, self_test)
    tp = config.tensor_parallel_size
    chosen = ChosenBackends(disabled=chooser.disabled)
    for shape in dict.fromkeys(attention.local(tp) for attention in model.spec.attention_layers()):
        shapes = kernel_shapes(shape, config.block_size, dtype, in_fp8=model.kv_format.fp8)
        chosen.attention[shape] = chooser.choose(
            "attention",
            config.attention_backend,
            why_unsupported=partial(attention_backends.unsupported_reason, shapes=shapes, target=target),
            find_fault=partial(_attention_fault, shapes=shapes, window=shape.window, target=target),
        )
    for state in dict.fromkeys(delta_net.cache(tp) for delta_net in model.spec.recurrent_layers()):
        chosen.delta_net[state] = chooser.choose(
            "delta-net",
            config.attention_backend,
            why_unsupported=partial(delta_net_backends.unsupported_reason, shape=state, dtype=dtype, target=target),
            find_fault=partial(_delta_net_fault, shape=state, dtype=dtype, target=target),
        )
    has_fp8_matmul = "float8_e4m3fn" in quantised_backends.eight_bit_types(target, dtype)
    packed_shapes = model.packed_shapes(tp) | model.fp8_row_shapes(tp, has_fp8_matmul=has_fp8_matmul)
    matrices = _Matrices(packed_shapes, model.stack_shapes(tp))
    chosen.linear = _choose_linear(chooser, config.linear_backend, matrices, dtype)
    return chosen


def choose_draft_backends(
    config: Config,
    model: ModelConfig,
    dtype: str,
    target: KernelTarget,
    disabled_kernels: Mapping[str, str],
    notify: Notify,
    *,
    self_test: bool = True,
) -> ChosenBackends | None:
    """Does the same for the model's drafter, if it has one. Its shapes are its own."""
    if model.draft is None:
        return None

    def name_the_drafter(message: Notice | Progress) -> None:
        notify(Notice(f"for the draft, {message.text}", message.warning) if isinstance(message, Notice) else message)

    return choose_backends(config, model.draft, dtype, target, disabled_kernels, name_the_drafter, self_test=self_test)


class _Chooser:
    """The rules that all kinds of kernel share. XLA takes the place of a backend only if the user named none."""

    def __init__(
        self, target: KernelTarget, disabled_kernels: Mapping[str, str], notify: Notify, self_test: bool
    ) -> None:
        self.target = target
        self.notify = notify
        self.disabled: list[str] = []
        self._earlier_faults = disabled_kernels
        self._self_test = self_test
        self._warnings: set[str] = set()

    def preferred(self, requested: str) -> str:
        if requested != "auto":
            return requested
        return "native" if self.target.capability is None else "pallas"

    def choose(
        self,
        kind: str,
        requested: str,
        why_unsupported: Callable[[str], str | None],
        find_fault: Callable[[str], str | None],
    ) -> str:
        backend = self.preferred(requested)
        if backend == "xla":
            return "xla"
        kernel = backend if kind == "attention" else f"{backend} {kind}"
        unsupported_reason = why_unsupported(backend)
        problem = unsupported_reason or self._earlier_faults.get(kernel)
        if not problem:
            if self._self_test:
                self.notify(Progress(f"checking the {kind} kernel", kernel=kernel, deadline=KERNEL_DEADLINE))
                _run_self_test(backend, kind, find_fault)
            return backend

        if requested != "auto":
            self.notify(Progress("choosing the kernels"))  # The kernel that was tested before is not to blame for this.
            raise StartupError(f"{_FLAGS[kind]} {backend} cannot serve: {problem}", f"{_FLAGS[kind]} xla")
        verdict = "does not apply" if unsupported_reason else "FAILED ITS CHECK and is disabled"
        warning = f"the {backend} {kind} kernel {verdict}: {problem}. The slower xla version serves"
        if warning not in self._warnings:
            self._warnings.add(warning)
            self.notify(Notice(warning, warning=True))
        if not unsupported_reason and kernel not in self.disabled:
            self.disabled.append(kernel)
        return "xla"


def _run_self_test(backend: str, kind: str, find_fault: Callable[[str], str | None]) -> None:
    try:
        fault = find_fault(backend)
    except Exception as error:  # Whatever a compiler or a driver raises, the answer is the same.
        message = " ".join(str(error).split())
        fault = f"it raised {type(error).__name__}: {message[:300]}"
    if fault:
        raise KernelFailed(backend, kind, fault)


def _attention_fault(backend: str, shapes: AttentionShape, window: int | None, target: KernelTarget) -> str | None:
    """Compares the kernel with NumPy, which takes less time than XLA's version would take to compile."""
    candidate = attention_backends.load(backend, target._replace(cores=attention_check.CORES))
    return attention_check.disagreement(candidate, shapes, window)


def _delta_net_fault(backend: str, shape: DeltaNetShape, dtype: str, target: KernelTarget) -> str | None:
    return delta_net_check.disagreement(delta_net_backends.load(backend, target), shape, dtype)


def _choose_linear(chooser: _Chooser, requested: str, matrices: _Matrices, dtype: str) -> str:
    """The native kernels multiply plain weights on a CPU. The Pallas kernels are for packed weights and for experts."""
    target = chooser.target
    if chooser.preferred(requested) == "native":
        return chooser.choose(
            "linear",
            requested,
            why_unsupported=lambda _: native_unsupported_reason(dtype, target),
            find_fault=lambda _: _native_linear_fault(dtype, has_experts=bool(matrices.stacks)),
        )
    if not any(matrices):
        if requested not in ("auto", "xla"):
            reason = "there are no experts, and no weights need unpacking"
            chooser.notify(Notice(f"--linear-backend has nothing to do here: {reason}"))
        return "xla"

    suited = _Matrices(
        set(filter(quantised_backends.kernel_supports, matrices.packed)),
        {shape for shape in matrices.stacks if grouped_backends.kernel_supports("pallas", shape)},
    )

    def why_unsupported(backend: str) -> str | None:
        reason = pallas_unsupported_reason(backend, dtype, target)
        if reason or any(suited):
            return reason
        return grouped_backends.SHAPE_NEEDED if matrices.stacks else quantised_backends.SHAPE_NEEDED

    def find_fault(backend: str) -> str | None:
        fault = _packed_matmul_fault(backend, suited.packed, dtype, target)
        return fault or _grouped_matmul_fault(backend, suited.stacks, dtype, target)

    backend = chooser.choose("linear", requested, why_unsupported, find_fault)
    unsuited = [
        f"matrices of {each.out} x {each.columns} in groups of {each.group}" for each in matrices.packed - suited.packed
    ]
    unsuited += [f"experts of {each.out} x {each.columns}" for each in matrices.stacks - suited.stacks]
    if backend != "xla" and unsuited:
        warning = f"{min(unsuited)} do not suit the {backend} linear kernel, so the slower xla version multiplies them"
        chooser.notify(Notice(warning, warning=True))
    return backend


def _native_linear_fault(dtype: str, *, has_experts: bool) -> str | None:
    fault = native_check.disagreement(NativeMatmul(), dtype)
    fault = fault or native_check.rowwise_disagreement(NativeRowwise(), dtype)
    if has_experts:
        fault = fault or grouped_check.disagreement(NativeGroupedMatmul(), StackShape(101, 300), dtype, (1,))
    return fault


def _grouped_matmul_fault(backend: str, shapes: set[StackShape], dtype: str, target: KernelTarget) -> str | None:
    """Tests each kind of matrix with each height of tile. They are shrunk, as the packed ones are."""
    kernel = grouped_backends.load(backend, target).kernel
    assert kernel
    heights = grouped_check.tile_heights(kernel)
    for shape in sorted(set(map(grouped_check.shrunk, shapes)), key=str):
        if fault := grouped_check.disagreement(kernel, shape, dtype, heights):
            return fault
    return None


def _packed_matmul_fault(backend: str, shapes: set[PackedShape], dtype: str, target: KernelTarget) -> str | None:
    """Tests each kind of matrix with each height of tile. They are shrunk, since size only makes the loops longer."""
    kernel = quantised_backends.load(backend, target._replace(cores=attention_check.CORES), dtype).kernel
    assert kernel
    small_shapes = set()
    for shape in shapes:
        small_shapes.add(shape._replace(out=128 - shape.out % 128, columns=9 * COLUMN_BLOCK))
    for shape in sorted(small_shapes):
        fault = quantised_check.disagreement(kernel, shape, dtype, (5, 16, 32, 64))
        if fault:
            return fault
    return None
