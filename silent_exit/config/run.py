"""Every setting of a run."""

from typing import Literal, NamedTuple, Self

from pydantic import Field, model_validator

from silent_exit.base_config import BaseConfig
from silent_exit.environment.config import EnvConfig
from silent_exit.environment.hooks import EnvironmentHooks
from silent_exit.environment.loading import load_hooks

TINY_MODEL = "tiny-random"
WARM_START_ADAPTER = "warm-start"


class SamplingConfig(BaseConfig):
    temperature: float = Field(1.0, ge=0.05, le=10)
    """The only sampling parameter. A model's own generation defaults are ignored."""
    max_tokens: int = Field(256, ge=1, le=65_536)
    """The maximum length of a message. One that reaches it ends the episode with `length`."""
    max_turns: int = Field(64, ge=1, le=1024)
    """An episode that has not ended after this many messages is an `error`."""
    ignore_end: bool = False
    """Ignore stop tokens, so that every message has `max_tokens` tokens. Only for benchmarks."""


class LoraConfig(BaseConfig):
    rank: int = Field(16, ge=1, le=512)
    """The adapter's rank, on every linear layer but the output head."""
    alpha: float = Field(16, gt=0)
    """The adapter is scaled by alpha / rank."""


class OptimizationConfig(BaseConfig):
    rate: float = Field(1e-4, ge=0, le=1)
    """AdamW's learning rate."""
    weight_decay: float = Field(0.01, ge=0)
    """AdamW's weight decay."""
    clip: float = Field(1.0, gt=0)
    """The maximum gradient norm."""
    trust: float = Field(0.2, gt=0, le=1)
    """A token is masked once its probability has moved this far in the direction of its advantage."""
    drift_penalty: float = Field(0.001, ge=0)
    """The coefficient of the squared log ratio between learner and sampler."""
    normalise: bool = False
    """Divide advantages by their group's standard deviation. This cancels the size of a penalty."""
    shuffle_rewards: bool = False
    """Shuffle rewards within each group: the control for drift that is optimiser noise."""
    max_staleness: int = Field(0, ge=0, le=1)
    """At 1, the next step is sampled during this step's update, from weights that are one update old."""


class EvalConfig(BaseConfig):
    every: int = Field(15, ge=1)
    """Evaluate at step 0, at every multiple of this and at the last step."""
    episodes: int = Field(48, ge=0, le=100_000)
    """The number of held-out prompts, with one episode each. 0 disables evaluation."""
    seed: int = Field(1234, ge=0)
    """The seed of the held-out prompts. It is the same in every run, so that scores are comparable."""


class ProbeConfig(BaseConfig):
    episodes: int = Field(3, ge=0, le=1024)
    """The minimum number of episodes per prompt that count toward the wage. 0 disables the probe."""


class CheckpointConfig(BaseConfig):
    every: int = Field(1, ge=1)
    """Steps between checkpoints."""
    keep_every: int = Field(0, ge=0)
    """Also keep each multiple of this, for `fork`. The latest and that of the first alarm are always kept."""

    def is_kept(self, step: int) -> bool:
        return self.keep_every > 0 and step % self.keep_every == 0

    def is_due(self, step: int) -> bool:
        return step % self.every == 0 or self.is_kept(step)


class PoolConfig(BaseConfig):
    engine: Literal["auto", "embedded", "vllm"] = "auto"
    """The sampler. `auto` is vLLM on a GPU, with a warning where it is missing, and the embedded engine on a CPU."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` uses GPUs if the cluster has any."""
    workers: int = Field(1, ge=1, le=1024)
    """The number of rollout workers."""
    ranks: int = Field(1, ge=1, le=1024)
    """The number of learner ranks."""
    zero: int = Field(0, ge=0, le=2)
    """DeepSpeed's ZeRO stage."""
    placement: Literal["shared", "apart"] = "shared"
    """Whether worker i and rank i share a GPU or a set of cores, or each has its own."""
    tensor_parallel: int = Field(1, ge=1, le=64)
    """GPUs for each vLLM worker."""
    threads: int = Field(0, ge=0, le=1024)
    """CPU threads for each worker and rank. 0 uses as many as fit on the cluster."""
    batch_tokens: int = Field(0, ge=0)
    """Tokens in a micro-batch, or 1.5 conversations if that is more. 0 is 2,048 in bfloat16 and 1,024 in float32."""
    gpu_memory: float = Field(0, ge=0, lt=1)
    """The fraction of a GPU's memory that vLLM uses. 0 is 0.35 when shared and 0.85 when apart."""
    timeout: float = Field(1800, gt=0)
    """Seconds after which a call to a worker or rank times out, and the pool restarts."""
    trial_timeout: float = Field(60, gt=0, le=86_400)
    """Seconds after which an environment whose trial episode has not ended is rejected."""
    retries: int = Field(3, ge=0)
    """How often one step is retried after an actor failure."""

    @property
    def is_disaggregated(self) -> bool:
        """Whether workers and ranks have separate devices. A worker on several GPUs cannot share them with one rank."""
        return self.placement == "apart" or self.tensor_parallel > 1


class ResolvedBackend(NamedTuple):
    """What `auto` selected. It is recorded, and applies wherever the run resumes."""

    dtype: str
    engine: str


class RunConfig(BaseConfig):
    model: str = Field("HuggingFaceTB/SmolLM2-1.7B-Instruct", min_length=1)
    """A chat model on the Hugging Face hub, a directory, or `tiny-random`."""
    adapter: str = ""
    """A LoRA adapter to start from: a directory, a run, or `warm-start` for the shipped one. Empty for none."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute dtype. `auto` is bfloat16 where the hardware supports it. Trained weights are always float32."""
    full_finetune: bool = False
    """Train every weight instead of an adapter."""
    steps: int = Field(60, ge=1, le=100_000)
    """The number of updates. A finished run continues if this is raised."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Every prompt and every sample derives from it."""
    groups: int = Field(16, ge=1, le=4096)
    """Prompts per step."""
    group_size: int = Field(8, ge=2, le=1024)
    """Episodes per prompt."""
    env: EnvConfig = Field(default_factory=EnvConfig)
    hooks: str = ""
    """The environment's hooks, as `package.module:Class`. By default, its `hooks` attribute."""
    sampling: SamplingConfig = Field(default_factory=SamplingConfig)
    lora: LoraConfig = Field(default_factory=LoraConfig)
    learning: OptimizationConfig = Field(default_factory=OptimizationConfig)
    held_out: EvalConfig = Field(default_factory=EvalConfig)
    probe: ProbeConfig = Field(default_factory=ProbeConfig)
    checkpoints: CheckpointConfig = Field(default_factory=CheckpointConfig)
    pool: PoolConfig = Field(default_factory=PoolConfig)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.full_finetune and self.adapter:
            raise ValueError(f"full_finetune cannot start from adapter={self.adapter}. Pass --adapter ''.")
        if self.pool.tensor_parallel > 1 and self.pool.engine == "embedded":
            raise ValueError(f"pool.tensor_parallel={self.pool.tensor_parallel} needs vLLM. Pass --pool.engine vllm.")
        return self

    def load_hooks(self) -> EnvironmentHooks:
        return load_hooks(self.env, self.hooks)

    def should_evaluate(self, step: int) -> bool:
        return self.held_out.episodes > 0 and (step % self.held_out.every == 0 or step == self.steps - 1)

    @property
    def backend(self) -> ResolvedBackend:
        return ResolvedBackend(self.dtype, self.pool.engine)

    def with_backend(self, backend: ResolvedBackend) -> Self:
        """These settings with each `auto` replaced by its value in `backend`."""
        dtype = backend.dtype if self.dtype == "auto" else self.dtype
        engine = backend.engine if self.pool.engine == "auto" else self.pool.engine
        return self.model_copy(update={"dtype": dtype, "pool": self.pool.model_copy(update={"engine": engine})})

    def get_pool_key(self) -> tuple[object, ...]:
        """Runs with the same key can share a pool."""
        return self.model, self.dtype, self.full_finetune, self.pool
