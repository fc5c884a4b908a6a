"""Picks the attention kernel. A Pallas kernel serves only after it has matched XLA's on this device."""

from collections.abc import Callable, Collection, Mapping

from jaxserve.errors import StartupError
from jaxserve.messages import Notice, Progress
from jaxserve_kernels.attention import backends, check
from jaxserve_kernels.attention.backends import Target
from jaxserve_kernels.attention.paged import Shapes

KERNEL_DEADLINE = 180.0  # A kernel that waits on a barrier which never fires hangs for good. Compiling counts.


def cannot_serve(name: str, fault: str) -> StartupError:
    return StartupError(f"--attention-backend {name} cannot serve: {fault}", "--attention-backend xla")


def choose_attention(
    asked: str,
    shapes: Shapes,
    windows: Collection[int | None],
    target: Target,
    set_aside: Mapping[str, str],
    tell: Callable[[Notice | Progress], None],
    *,
    present: bool = True,
) -> tuple[str, list[str]]:
    """The kernel to use, and those that failed. `set_aside` holds any that failed this check in an earlier engine.

    Nothing can be checked on a device that is not `present`.
    """
    if asked == "xla" or (asked == "auto" and target.capability is None):
        return "xla", []
    name = "pallas" if asked == "auto" else asked
    obstacle = backends.obstacle(name, shapes, target.capability)
    fault = obstacle or set_aside.get(name)
    if not fault and not present:
        return name, []
    if not fault:
        tell(Progress("checking the attention kernel", kernel=name, deadline=KERNEL_DEADLINE))
        if fault := _fault(name, shapes, windows, target):
            # A bad kernel may have spoilt the CUDA context, so the next one serves from a new process.
            raise StartupError(fault, "--attention-backend xla")
        return name, []
    if asked != "auto":
        raise cannot_serve(name, fault)
    verdict = "does not apply" if obstacle else "FAILED ITS CHECK and is set aside"
    tell(Notice(f"the {name} attention kernel {verdict}: {fault}. The slower xla version serves", warning=True))
    return "xla", [] if obstacle else [name]


def _fault(name: str, shapes: Shapes, windows: Collection[int | None], target: Target) -> str | None:
    try:
        candidate, reference = (backends.load(each, target._replace(cores=check.CORES)) for each in (name, "xla"))
        return next(filter(None, (check.disagreement(candidate, reference, shapes, w) for w in windows)), None)
    except Exception as error:  # Whatever a compiler or a driver raises, the answer is the same.
        return f"it raised {type(error).__name__}: {' '.join(str(error).split())[:300]}"
