"""What the front end and the engine say to each other: typed MessagePack, each message behind its length."""

import msgspec

from jaxserve.config.settings import Config
from jaxserve.models.model_config import ModelConfig


class SamplingOptions(msgspec.Struct, frozen=True):
    """The part of a request's sampling that runs on the device, with every default filled in."""

    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0
    min_p: float = 0.0
    # Draws depend on these and the position alone, so a resumed request draws the same numbers.
    seed: int = 0
    choice: int = 0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    min_tokens_banned_ids: frozenset[int] = frozenset()  # Cannot be drawn before `min_tokens` are made.
    logprobs: int | None = None  # How many of the best tokens to report beside the drawn one.

    @property
    def adjusts(self) -> bool:
        """Whether the logits are changed token by token, which takes a history on the device."""
        penalised = self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty
        return bool(penalised or self.logit_bias or self.min_tokens)


class HostGroup(msgspec.Struct):
    """How the engines of several hosts find each other. Every new set of engines gets new ports and passes."""

    rank: int
    own: str  # This host's IP address, as the others reach it.
    leader: str  # That of rank 0.
    coordinator_port: int  # JAX's.
    step_port: int
    passes: dict[int, bytes]  # By rank, for the step port. A follower has only its own.


class FileStamp(msgspec.Struct, frozen=True, array_like=True):
    """A file of weights, as it was when the server opened it."""

    name: str  # Within the checkpoint's folder.
    size: int
    modified_ns: int


class Start(msgspec.Struct, tag=True):
    config: Config
    model_config: ModelConfig
    folder: str
    disabled_kernels: dict[str, str]  # Kernels that failed their check in an earlier engine, and how.
    working_bytes: int | None = None  # As the first engine measured them, so that every later one has the same pool.
    fast_restart: bool = (
        False  # Streams are waiting, and the engine before this one left these very programs in the cache.
    )
    group: HostGroup | None = None
    # Their descriptors come with this message, in this order. With none, the engine opens the folder itself.
    files: list[FileStamp] = []
    checksum: int | None = None  # Of the weights, as this host's first engine reported it.


class SelfTest(msgspec.Struct, tag=True):
    """In place of Start: try the devices, say what worked, and load nothing."""

    config: Config
    model_config: ModelConfig | None


class AotCompile(msgspec.Struct, tag=True):
    """In place of Start: compile for GPUs that are not there."""

    config: Config
    model_config: ModelConfig
    gpu: str
    cuda: tuple[int, int]  # The newest that their driver supports.


class EngineRequest(msgspec.Struct, tag=True):
    id: int
    prompt: list[int]
    output: list[int]  # Made already, by an earlier engine perhaps. It counts towards `max_tokens`.
    max_tokens: int
    stop_ids: frozenset[int]
    sampling: SamplingOptions
    prompt_logprobs: int | None = None
    cache_salt: str = ""  # Only requests with the same salt share pages.
    scored: int = 0  # How many of the prompt's scores an earlier engine has reported.
    adapter: str = ""  # The key of one that this engine has been given.
    grammar: str = ""  # In Lark. It has compiled before, and this engine has been given the vocabulary.
    # The choices and prompts of one client request have the same group, and share that request's part of the engine.
    group: int | None = None


class Vocabulary(msgspec.Struct, tag=True):
    """What grammars need of the tokenizer."""

    pieces: list[bytes]  # One for each of the model's rows.
    special: list[int]
    ends: list[int]


class Abort(msgspec.Struct, tag=True):
    id: int


class LoraFactor(msgspec.Struct, array_like=True):
    dtype: str
    rank: int
    data: bytes  # [rank, in] for the first factor and [rank, out] for the second.


class LoraUpdate(msgspec.Struct, array_like=True):
    """What an adapter adds to one matrix: `scale` times the product of two factors."""

    a: LoraFactor
    b: LoraFactor
    scale: float


class LoraAdapter(msgspec.Struct, tag=True):
    """It travels whole, so that no engine and no other host depends on its files."""

    key: str  # A hash of the rest.
    modules: dict[str, LoraUpdate]  # By their published names.


class UnloadLora(msgspec.Struct, tag=True):
    """No request uses this adapter any more, or will."""

    key: str


class Progress(msgspec.Struct, tag=True):
    phase: str
    done: int = 0
    total: int = 0
    kernel: str | None = None  # On trial: if the engine dies or hangs now, this kernel is to blame.
    deadline: float = 1800  # Seconds until the next message, after which the engine counts as hung.
    collective: bool = False  # The phase tests a collective, which is to blame if the engine crashes or hangs now.


class Notice(msgspec.Struct, tag=True):
    """A choice that the engine made and the user should hear of."""

    text: str
    warning: bool = False


class StartupFailure(msgspec.Struct, tag=True):
    """The engine cannot start with these settings."""

    problem: str
    fix: str
    kernel: str | None = None  # That it was checking.
    final: bool = False  # No later engine could start either.


class SelfTestResult(msgspec.Struct, tag=True):
    """The answer to Examine: what each trial showed."""

    trials: dict[str, str]


class AotCompileResult(msgspec.Struct, tag=True):
    """The answer to Rehearse. Bytes are those of one device."""

    attention_backend: str
    linear_backend: str
    temp_bytes: int
    working_bytes: int
    all_reduces: int  # In one forward pass.
    decode_tokens: int  # The rest describes the forward pass and the sampling of a step of this size.
    decode_cuda_graphs: int
    decode_launches_outside_graphs: int
    decode_nccl_calls: int


class Ready(msgspec.Struct, tag=True):
    device: str
    devices: int  # On all hosts.
    dtype: str
    attention_backend: str
    quantization: str | None  # In words.
    disabled_kernels: list[str]  # Kernels that failed their check.
    max_length: int
    slots: int
    kv_pages: int
    kv_tokens: int
    weight_bytes: int  # On the device that has most, as with the next two.
    working_bytes: int
    kv_bytes: int
    checksum: int | None = None  # Of all that it read of the weights.


class TokenLogprobs(msgspec.Struct, array_like=True, gc=False):
    """How likely the model found one token, by its raw logits, and which tokens it found likeliest."""

    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


class SchedulerStats(msgspec.Struct):
    running: int = 0
    waiting: int = 0
    used_pages: int = 0
    preemptions: int = 0  # Since the start.


NOT_A_NUMBER = -1  # Stands in for a token when the logits were not finite. It ends the request.


class EngineOutput(msgspec.Struct, tag=True):
    """One for each turn of the engine's loop, tokens or not, so that silence means a hang."""

    ids: list[int] = []  # A request whose drafts were right comes several times.
    tokens: list[int] = []  # One for each id.
    scores: dict[int, TokenLogprobs] = {}  # By their place in `tokens`, for the requests that asked.
    prompt_scores: dict[int, list[TokenLogprobs]] = {}  # The next of a prompt's, which start at its second token.
    started: dict[int, int] = {}  # Requests that ran for the first time, and their tokens from the prefix cache.
    drafts: list[tuple[int, int]] = []  # For each request that had some: how many, and how many were right.
    grammar_errors: dict[int, str] = {}  # Requests that have ended because their grammar could not go on, and why.
    load: SchedulerStats = msgspec.field(default_factory=SchedulerStats)
    # Requests whose first step is about to be launched, which the engine may not outlive. Such a report has no more.
    launching: list[int] = []


class Heartbeat(msgspec.Struct, tag=True):
    """Takes the place of reports while the engine has nothing to do."""


class PeerDisconnected(msgspec.Struct, tag=True):
    """The engine is about to exit, because its link to the engine of another host broke."""


Command = EngineRequest | Abort | LoraAdapter | UnloadLora | Vocabulary
ToEngine = Start | SelfTest | AotCompile | Command
StartupReply = Ready | SelfTestResult | AotCompileResult | StartupFailure  # To the first message.
FromEngine = Progress | Notice | StartupReply | EngineOutput | Heartbeat | PeerDisconnected

decode_to_engine = msgspec.msgpack.Decoder(ToEngine).decode
decode_from_engine = msgspec.msgpack.Decoder(FromEngine).decode
