"""Sampling with vLLM, using token ids, prefix caching and vLLM's LoRA."""

import itertools
import os
import tempfile
from typing import Any

from actors.engines.protocol import Completion, Request
from learner.model.architecture import check_architecture, get_length_limit, read_model_config
from learner.model.files import get_context_length, get_model_directory
from learner.model.module_replacement import get_lora_target_sizes
from learner.model.policy import to_tensor
from learner.weights import Weights, build_adapter_shapes, check_adapter_shapes, write_adapter
from silent_exit.config.run import RunConfig
from silent_exit.errors import InvalidInputError
from silent_exit.records.storage import Location

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_MAX_TEMPERATURE = 2


def _check_temperature(temperature: float) -> None:
    if temperature > _MAX_TEMPERATURE:
        raise InvalidInputError(
            f"sampling.temperature={temperature:g} is above vLLM's maximum of {_MAX_TEMPERATURE}. "
            "Lower it, or pass --pool.engine embedded."
        )


def _check_lora_support(model_directory: str, model: str) -> None:
    from vllm.config import ModelConfig

    model_config = ModelConfig(model_directory, skip_tokenizer_init=True)
    model_class, architecture = model_config.registry.resolve_model_cls(model_config.architectures, model_config)
    if not getattr(model_class, "supports_lora", False):
        raise InvalidInputError(
            f"vLLM has no LoRA support for model={model} ({architecture}). "
            "Pass --pool.engine embedded, or --full_finetune."
        )


class VllmEngine:
    capacity = 1024

    def __init__(self, config: RunConfig, device: str) -> None:
        _check_temperature(config.sampling.temperature)
        # An in-process engine exits with its worker, and the episode loop steps it.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        self._model_directory = get_model_directory(config.model)
        check_architecture(self._model_directory)
        # With a larger max_model_len, vLLM would apply LongRoPE's long factors to short sequences too.
        max_model_len = get_context_length(self._model_directory)
        self._length_limit = get_length_limit(read_model_config(self._model_directory))
        options: dict[str, Any] = {}
        if device == "cuda":
            options["gpu_memory_utilization"] = config.pool.gpu_memory or (
                0.85 if config.pool.is_disaggregated else 0.35
            )
        else:
            os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "1")
            os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
            os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")
            # The CPU build crashes on a seeded request with chunked prefill.
            options |= {"enforce_eager": True, "enable_chunked_prefill": False, "max_num_batched_tokens": max_model_len}
        if not config.full_finetune:
            _check_lora_support(self._model_directory, config.model)
            self._lora_target_sizes = get_lora_target_sizes(self._model_directory)
            options |= {
                "enable_lora": True,
                "max_lora_rank": next(rank for rank in _LORA_RANKS if rank >= config.lora.rank),
            }
        import vllm

        self._llm = vllm.LLM(
            self._model_directory,
            dtype=config.dtype,
            tensor_parallel_size=config.pool.tensor_parallel,
            distributed_executor_backend="mp" if config.pool.tensor_parallel > 1 else "uni",
            max_model_len=max_model_len,
            skip_tokenizer_init=True,
            language_model_only=True,  # a multimodal checkpoint's processor would need the tokenizer
            generation_config="vllm",  # ignore the model's top_k and repetition penalty
            logprobs_mode="processed_logprobs",  # after the temperature, as the learner computes them
            enable_prefix_caching=True,
            **options,
        )
        self._engine = self._llm.llm_engine
        self._adapter_directory = tempfile.TemporaryDirectory(prefix="vllm-weights-")
        self._lora_request: Any = None
        self._ids = itertools.count(1)
        self._pending: dict[str, Request] = {}

    def load_weights(self, weights: Weights | None) -> None:
        self.reset()
        if self._lora_request:
            self._engine.remove_lora(self._lora_request.lora_int_id)
            Location(self._lora_request.lora_path).remove()
            self._lora_request = None
        if weights and weights.lora:
            from vllm.lora.request import LoRARequest

            # vLLM silently skips the tensors of layers that the model does not have.
            check_adapter_shapes(weights.shapes, build_adapter_shapes(self._lora_target_sizes, weights.lora.rank))
            # With a reused name or id, vLLM would serve the old adapter or its cached prefixes.
            lora_id = next(self._ids)
            directory = Location(self._adapter_directory.name) / str(lora_id)
            write_adapter(directory, weights, self._model_directory)
            self._lora_request = LoRARequest(f"adapter-{lora_id}", lora_id, directory.path)
        elif weights:
            self._reload_full_weights(weights)
        if not self._engine.reset_prefix_cache():
            raise RuntimeError("vLLM's reset_prefix_cache failed, so the cache may hold states from older weights.")

    def _reload_full_weights(self, weights: Weights) -> None:
        tensors = {name: to_tensor(array) for name, array in weights.arrays().items()}
        # Without an explicit entry, a tied output head silently keeps the old embedding.
        if "lm_head.weight" not in tensors:
            tensors["lm_head.weight"] = next(iter(tensors.values()))
        # One call for all tensors: vLLM fuses q, k and v, and is silently wrong if it receives only some of them.
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": list(tensors.items())})

    def reset(self) -> None:
        if self._pending:
            self._engine.abort_request(list(self._pending))
            self._pending.clear()

    def add_request(self, request: Request) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        _check_temperature(request.temperature)  # runs with different temperatures share an engine
        if self._length_limit:
            self._length_limit.check(len(request.tokens) + request.max_tokens)
        request_id = str(next(self._ids))
        self._pending[request_id] = request
        sampling_params = SamplingParams(
            temperature=request.temperature,
            max_tokens=request.max_tokens,
            seed=request.seed,
            stop_token_ids=sorted(request.stop_tokens),
            ignore_eos=True,  # only `stop_tokens` end a message
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        self._engine.add_request(
            request_id, {"prompt_token_ids": request.tokens}, sampling_params, lora_request=self._lora_request
        )

    def step(self) -> list[Completion]:
        finished = []
        for output in self._engine.step():
            if output.finished:
                completion = output.outputs[0]
                tokens = list(completion.token_ids)
                logprobs = [entry[token].logprob for token, entry in zip(tokens, completion.logprobs, strict=True)]
                request = self._pending.pop(output.request_id)
                if completion.finish_reason in ("stop", "length"):
                    finished.append(
                        Completion(request.episode, tokens[-1] not in request.stop_tokens, tokens, logprobs)
                    )
                else:
                    finished.append(
                        Completion(request.episode, error=f"vLLM returned finish_reason={completion.finish_reason}.")
                    )
        return finished
