"""Picks the kernels. A Pallas or native kernel serves only after it has given right results on this device."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.ipc.messages import Notice, Progress
from jaxserve.layers.decoder import attention_shapes
from jaxserve.models.matrices import packed_shapes
from jaxserve.models.spec import ModelConfig
from jaxserve_kernels import matmul
from jaxserve_kernels.attention import backends, check, paged
from jaxserve_kernels.attention.backends import Target
from jaxserve_kernels.native import check as native_check
from jaxserve_kernels.native.calls import NativeMatmul
from jaxserve_kernels.quantised import backends as products
from jaxserve_kernels.quantised import check as product_check
from jaxserve_kernels.quantised.form import BLOCK, Shape

KERNEL_DEADLINE = 180.0  # A kernel that waits on a barrier which never fires hangs for good. Compiling counts.

Notify = Callable[[Notice | Progress], None]


class KernelFailed(StartupError):
    """A kernel gave wrong results in its check, or raised."""

    def __init__(self, name: str, kind: str, fault: str) -> None:
        super().__init__(fault, f"--{kind}-backend xla")
        self.kernel = f"{name} {kind}"


class Kernels(NamedTuple):
    attention: str
    linear: str
    disabled_kernels: list[str]  # Those that failed their check.

    def load(self, target: Target, dtype: str) -> tuple[matmul.Matmul, paged.Attention, products.QuantisedMatmuls]:
        plain: matmul.Matmul = matmul.on_cpu if target.capability is None else matmul.on_gpu
        plain = NativeMatmul(few_rows_only=target.matrix_unit) if self.linear == "native" else plain
        return plain, backends.load(self.attention, target), products.load(self.linear, target, dtype)


def _preferred(asked: str, target: Target) -> str:
    return asked if asked != "auto" else "native" if target.capability is None else "pallas"


def choose_kernels(
    config: Config,
    model: ModelConfig,
    dtype: str,
    target: Target,
    disabled_kernels: Mapping[str, str],
    notify: Notify,
    *,
    present: bool = True,
) -> Kernels:
    """`disabled_kernels` holds any that failed in an earlier engine. A device that is not `present` checks none."""
    failed, on_trial = [], target._replace(cores=check.CORES)

    def choose(
        kind: str, asked: str, obstacle_of: Callable[[str], str | None], fault_of: Callable[[str], str | None]
    ) -> str:
        if (name := _preferred(asked, target)) == "xla":
            return "xla"
        key, unsupported_reason = name if kind == "attention" else f"{name} {kind}", obstacle_of(name)
        if not (fault := unsupported_reason or disabled_kernels.get(key)):
            if present:
                notify(Progress(f"checking the {kind} kernel", kernel=key, deadline=KERNEL_DEADLINE))
                if fault := _unless_raised(fault_of, name):
                    # A bad kernel may have spoilt the CUDA context, so the next one serves from a new process.
                    raise KernelFailed(name, kind, fault)
            return name
        if asked != "auto":
            notify(Progress("choosing the kernels"))  # The kernel that was on trial before is not to blame for this.
            raise StartupError(f"--{kind}-backend {name} cannot serve: {fault}", f"--{kind}-backend xla")
        verdict = "does not apply" if unsupported_reason else "FAILED ITS CHECK and is set aside"
        notify(Notice(f"the {name} {kind} kernel {verdict}: {fault}. The slower xla version serves", warning=True))
        failed.extend([] if unsupported_reason else [key])
        return "xla"

    heads = attention_shapes(model, config.tensor_parallel_size, config.block_size, dtype)

    def attention_fault(name: str) -> str | None:
        # NumPy is done in the time that a CPU takes to load XLA's version.
        candidate, reference = backends.load(name, on_trial), None if name == "native" else backends.load("xla", target)
        return next(
            filter(None, (check.disagreement(candidate, reference, heads, w) for w in set(model.windows))), None
        )

    attention = choose(
        "attention",
        config.attention_backend,
        lambda name: backends.unsupported_reason(name, heads, target),
        attention_fault,
    )
    if _preferred(config.linear_backend, target) == "native":
        linear = choose(
            "linear",
            config.linear_backend,
            lambda _: backends.native_unsupported_reason(dtype, target),
            lambda _: native_check.disagreement(NativeMatmul(), dtype),
        )
        return Kernels(attention, linear, failed)
    if not (shapes := packed_shapes(model, config.tensor_parallel_size)):
        if config.linear_backend not in ("auto", "xla"):
            notify(Notice("--linear-backend has nothing to do here: no weights are quantised in groups"))
        return Kernels(attention, "xla", failed)
    linear = choose(
        "linear",
        config.linear_backend,
        lambda name: products.unsupported_reason(name, shapes, dtype, target.capability),
        lambda name: _linear_fault(name, shapes, dtype, on_trial),
    )
    if linear != "xla" and (left := min((shape for shape in shapes if not products.takes(shape)), default=None)):
        text = (
            f"matrices of {left.out} x {left.columns} in groups of {left.group} do not suit the {linear} linear kernel"
        )
        notify(Notice(f"{text}, so the slower xla version multiplies them", warning=True))
    return Kernels(attention, linear, failed)


def _linear_fault(name: str, shapes: set[Shape], dtype: str, target: Target) -> str | None:
    """Each kind of matrix, with each height of tile. They are small, since size changes only how long the loops are."""
    kernel = products.load(name, target, dtype).kernel
    assert kernel
    small = {shape._replace(out=128 - shape.out % 128, columns=9 * BLOCK) for shape in shapes if products.takes(shape)}
    faults = (product_check.disagreement(kernel, shape, dtype, (5, 16, 32, 64)) for shape in sorted(small))
    return next(filter(None, faults), None)


def _unless_raised(fault_of: Callable[[str], str | None], name: str) -> str | None:
    try:
        return fault_of(name)
    except Exception as error:  # Whatever a compiler or a driver raises, the answer is the same.
        return f"it raised {type(error).__name__}: {' '.join(str(error).split())[:300]}"
