"""The messages between the front end and the engine. `framing.py` carries them as MessagePack.

The first message to an engine says what it is for: `Start`, `SelfTest` or `AotCompile`. After `Start` and `Ready`,
commands go in, and an `EngineOutput` comes out for every step.
"""

import msgspec

from jaxserve.config.settings import Config
from jaxserve.models.model_config import ModelConfig

NOT_A_NUMBER = -1  # Stands for a token when the logits were not finite. It ends the request.
OPENING_DEVICES = "opening the devices"  # The phase of start-up in which a dead GPU shows.


# Requests, and the other commands for a running engine.


class SamplingOptions(msgspec.Struct, frozen=True):
    """The sampling parameters that the device applies, with every default filled in."""

    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0
    min_p: float = 0.0
    # The random numbers depend on these two and the position alone, so a resumed request gets the same ones.
    seed: int = 0
    choice: int = 0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    min_tokens_banned_ids: frozenset[int] = frozenset()  # These cannot be sampled before `min_tokens` are generated.
    logprobs: int | None = None  # How many of the top tokens to report beside the sampled one.
    logprob_token_ids: list[int] = []  # These are reported in place of the top tokens. There are `logprobs` of them.

    @property
    def adjusts_logits(self) -> bool:
        """Whether single logits are changed, which takes a `PenaltyState` on the device."""
        has_penalty = self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty
        return bool(has_penalty or self.logit_bias or self.min_tokens)


class ThinkingBudget(msgspec.Struct, frozen=True):
    """A limit on the reasoning with which a reply may start."""

    max_tokens: int
    start: str  # The tag that opens the reasoning. It is empty if the prompt has done that.
    end: str
    closing_ids: list[int]  # These are forced when the budget is spent.


class TokenFilter(msgspec.Struct, frozen=True):
    """The tokens that a reply may have, by `allowed_token_ids` and `bad_words`."""

    vocab_size: int
    allowed_ids: list[int]  # If it is empty, all are allowed.
    bad_words: list[list[int]]  # The output holds none of these sequences.


class EngineRequest(msgspec.Struct, tag=True):
    """One choice of one prompt."""

    id: int
    prompt: list[int]
    output: list[int]  # Tokens that were generated earlier, perhaps by another engine. They count towards `max_tokens`.
    max_tokens: int
    stop_ids: frozenset[int]
    sampling: SamplingOptions
    prompt_logprobs: int | None = None
    cache_salt: str = ""  # Only requests with the same salt share pages.
    num_prompt_logprobs_done: int = 0  # An earlier engine has reported this many.
    lora_key: str = ""  # That of a `LoraAdapter` which this engine has been sent.
    grammar: str = ""  # In Lark. It has compiled before, and this engine has been sent the `Vocabulary`.
    # The choices and prompts of one client request have the same group, and share that request's part of the engine.
    group: int | None = None
    thinking_budget: ThinkingBudget | None = None  # With one, this engine has been sent the `Vocabulary`.
    token_filter: TokenFilter | None = None
    priority: int = 0  # The lowest is the most urgent. All requests of a group have the same.

    @property
    def has_masks(self) -> bool:
        """Whether the engine may have to mask its tokens."""
        return bool(self.grammar or self.thinking_budget or self.token_filter)


class Abort(msgspec.Struct, tag=True):
    id: int


class Vocabulary(msgspec.Struct, tag=True):
    """What grammars and thinking budgets need of the tokenizer."""

    pieces: list[bytes]  # One for each row of the model's embedding.
    special: list[int]
    ends: list[int]


class LoraFactor(msgspec.Struct, array_like=True):
    dtype: str
    rank: int
    data: bytes  # It is [rank, in] for A, and [rank, out] for B.


class LoraUpdate(msgspec.Struct, array_like=True):
    """What an adapter adds to one matrix: `scale` times B times A."""

    a: LoraFactor
    b: LoraFactor
    scale: float


class LoraAdapter(msgspec.Struct, tag=True):
    """An adapter with all of its weights, so that no engine and no other host depends on its files."""

    key: str  # A hash of the weights.
    modules: dict[str, LoraUpdate]  # By their names in the base model's checkpoint.


class UnloadLora(msgspec.Struct, tag=True):
    """Says that no request uses this adapter any more, or will."""

    key: str


class SharedTensor(msgspec.Struct, frozen=True, array_like=True):
    """A tensor in the supervisor's shared memory, which replaces the checkpoint's."""

    version: int  # That of the update which wrote it.
    offset: int
    num_bytes: int
    dtype: str
    shape: tuple[int, ...]


class UpdatedWeights(msgspec.Struct, tag=True):
    """All tensors that have ever been updated. An engine loads those that are new to it before it reads on."""

    version: int = 0
    tensors: dict[str, SharedTensor] = {}  # By the checkpoint's names.


# What a running engine sends.


class TokenLogprobs(msgspec.Struct, array_like=True, gc=False):
    """The logprob of one token, and the top tokens at its position."""

    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


class HostCacheStats(msgspec.Struct):
    """The counts since the engine started. Bytes are those of rank 0's host."""

    stored_bytes: int = 0
    loaded_bytes: int = 0
    dropped: int = 0  # Pages and snapshots that left the device before they could be stored.
    failed_loads: int = 0  # Those that met an entry which was damaged, or gone from some host.


class SchedulerStats(msgspec.Struct):
    running: int = 0
    waiting: int = 0
    used_pages: int = 0
    preemptions: int = 0  # Since the engine started.
    host_cache: HostCacheStats | None = None


class EngineOutput(msgspec.Struct, tag=True):
    """The result of one `EngineCore.step`. It is sent even with no tokens, so that silence means a hang."""

    ids: list[int] = []  # A request whose drafts were accepted comes several times.
    tokens: list[int] = []  # One for each id.
    logprobs: dict[int, TokenLogprobs] = {}  # By index in `tokens`, for the requests that asked.
    prompt_logprobs: dict[int, list[TokenLogprobs]] = {}  # By request: the next ones, from its second token on.
    embeddings: dict[int, bytes] = {}  # Requests that have ended with this pooled vector, in float32.
    started: dict[int, int] = {}  # Requests that ran for the first time, with their number of cached tokens.
    loaded: dict[int, int] = {}  # For those that had any: how many of these tokens came from the host cache.
    drafts: list[tuple[int, int]] = []  # For each request that had drafts: how many, and how many were accepted.
    grammar_errors: dict[int, str] = {}  # Requests that have ended because their masks could not go on, and why.
    num_step_tokens: int = 0  # The tokens that the step computed, of prompts and outputs. It is 0 if none ended.
    stats: SchedulerStats = msgspec.field(default_factory=SchedulerStats)
    # Requests whose first step is about to be launched, and may crash the engine. Such an output holds nothing else.
    launching: list[int] = []
    weights_version: int = 0  # The engine has loaded this `UpdatedWeights`. Such an output holds nothing else either.


class Heartbeat(msgspec.Struct, tag=True):
    """Takes the place of outputs while the engine has nothing to do."""


class PeerDisconnected(msgspec.Struct, tag=True):
    """Says that the engine is about to exit, because its link to the engine of another host broke."""


# The first message to an engine.


class HostGroup(msgspec.Struct):
    """How the engines of several hosts find each other. Every new set of engines gets new ports and tokens."""

    rank: int
    own_address: str  # This host's IP address, as the others reach it.
    leader_address: str  # That of rank 0.
    coordinator_port: int  # The port of JAX's coordinator.
    step_port: int  # The port on which rank 0's engine sends the steps.
    tokens: dict[int, bytes]  # By rank, the secrets that open the step port. A follower has only its own.


class FileStamp(msgspec.Struct, frozen=True, array_like=True):
    """A file of weights, as it was when the server opened it."""

    name: str  # Within the checkpoint's folder.
    size: int
    modified_ns: int


class Checksums(msgspec.Struct, frozen=True):
    """The checksums of what the first engine has read of the weights, by tensor."""

    target: dict[str, int] | None = None
    draft: dict[str, int] | None = None


class StepCosts(msgspec.Struct, frozen=True):
    """The seconds that were measured at some sizes, from which the engine decides how many tokens to draft."""

    target: dict[int, float]  # A step of the model, by its number of tokens.
    draft: dict[int, float]  # One draft token for each request, by the number of requests.


class Start(msgspec.Struct, tag=True):
    """Tells the engine to load the model and serve it."""

    config: Config
    model_config: ModelConfig
    folder: str
    disabled_kernels: dict[str, str]  # Kernels that failed their self-test in an earlier engine, and how.
    working_bytes: int | None = None  # As the first engine measured them, so that every later one has the same pool.
    group: HostGroup | None = None
    # Their descriptors come with this message, in this order. With none, the engine opens the folder itself.
    files: list[FileStamp] = []
    checksum: Checksums | None = None  # As this host's first engine reported it.
    draft_folder: str = ""  # These two are the same for `model_config.draft`. Its descriptors follow the model's.
    draft_files: list[FileStamp] = []
    step_costs: StepCosts | None = None  # As the first engine measured them, so that a recovery need not.
    # With this, the descriptor of the shared memory that holds them comes first of all.
    updated_weights: UpdatedWeights | None = None
    replica: int = 0  # Its index under --data-parallel-size.
    # With a host cache, the last descriptor is its memory. This says to drop what the replica's earlier engines stored.
    distrust_host_cache: bool = False


class SelfTest(msgspec.Struct, tag=True):
    """Tells the engine to test the devices for `jaxserve doctor`, and to load nothing."""

    config: Config
    model_config: ModelConfig | None


class AotCompile(msgspec.Struct, tag=True):
    """Tells the engine to compile for absent GPUs, for `jaxserve plan --compile`."""

    config: Config
    model_config: ModelConfig
    gpu: str
    cuda: tuple[int, int]  # The newest version that their driver supports.


# What an engine sends in answer to that.


class Progress(msgspec.Struct, tag=True):
    """Says which phase of start-up the engine is in."""

    phase: str
    done: int = 0
    total: int = 0
    kernel: str | None = None  # The phase tests this kernel, which is to blame if the engine crashes or hangs now.
    deadline: float = 1800  # If no message follows within this many seconds, the engine counts as hung.
    collective: bool = False  # The phase tests a collective, which is to blame if the engine crashes or hangs now.


class Notice(msgspec.Struct, tag=True):
    """A choice that the engine made, and that the user should hear of."""

    text: str
    warning: bool = False


class StartupFailure(msgspec.Struct, tag=True):
    """Says that the engine cannot start with these settings."""

    problem: str
    fix: str
    kernel: str | None = None  # The kernel that it was testing.
    final: bool = False  # No later engine could start either.


class Ready(msgspec.Struct, tag=True):
    """The answer to `Start`. Bytes are those of the device that has the most."""

    device: str
    devices: int  # On all hosts.
    dtype: str
    attention_backend: str
    quantization: str | None  # Of the weights, in words.
    kv_quantization: str | None
    disabled_kernels: list[str]
    max_model_len: int
    max_num_seqs: int
    kv_pages: int
    kv_tokens: int
    weight_bytes: int
    working_bytes: int
    kv_bytes: int
    num_states: int = 0  # These two are for recurrent layers.
    state_bytes: int = 0
    checksum: Checksums | None = None  # It is None with dummy weights.
    step_costs: StepCosts | None = None


class SelfTestResult(msgspec.Struct, tag=True):
    """The answer to `SelfTest`."""

    details: dict[str, str]  # What each check showed, by its name.


class AotCompileResult(msgspec.Struct, tag=True):
    """The answer to `AotCompile`. Bytes are those of one device."""

    attention_backend: str
    linear_backend: str
    temp_bytes: int
    working_bytes: int
    all_reduces: int  # In one forward pass.
    largest_launches_per_layer: int  # In the largest step.
    decode_tokens: int  # The remaining fields describe a step of this size: forward pass, sampling and drafting.
    decode_launches_per_layer: int
    decode_cuda_graphs: int
    decode_launches_outside_graphs: int
    decode_nccl_calls: int


Command = EngineRequest | Abort | LoraAdapter | UnloadLora | Vocabulary | UpdatedWeights
ToEngine = Start | SelfTest | AotCompile | Command
StartupReply = Ready | SelfTestResult | AotCompileResult | StartupFailure
FromEngine = Progress | Notice | StartupReply | EngineOutput | Heartbeat | PeerDisconnected

decode_to_engine = msgspec.msgpack.Decoder(ToEngine).decode
decode_from_engine = msgspec.msgpack.Decoder(FromEngine).decode
