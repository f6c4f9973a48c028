"""Verifies on a loaded model what the prefix tree assumes. The checks are structural, so they hold in every dtype.

The model runs with an attention function that records its arguments and does not mix tokens. It is accepted only if
each call is plain causal attention, no other layer mixes tokens, and positions come from `position_ids` alone.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface

from learner.model.architecture import ModelConfig, get_length_limit, reject_architecture
from learner.model.files import MAX_CONVERSATION_TOKENS

_IMPLEMENTATION = "architecture_probe"
_TOKENS = [11, 12, 13, 14, 15, 16, 17, 18]
# Arguments that tree attention applies itself, or that do not affect attention's output.
_SUPPORTED_ARGUMENTS = frozenset(
    {"tree", "scaling", "position_ids", "cache_position", "use_cache", "logits_to_keep", "return_dict"}
    | {"output_attentions", "output_hidden_states", "output_router_logits"}
)
_ARGUMENT_DESCRIPTIONS = {
    "s_aux": "attention sinks",
    "softcap": "attention logit soft-capping",
    "position_bias": "attention position biases",
    "is_causal": "bidirectional attention",
    "sliding_window": "a sliding window that its config does not state",
}
# Only the first layers are compared, so that rounding has not accumulated. Using the wrong positions changes their
# states by about their norm, and rounding to bfloat16 by 0.004 of it.
_COMPARED_CALL_COUNT = 4
_RELATIVE_TOLERANCE = 0.03


@dataclass(frozen=True)
class _AttentionCall:
    states: Tensor
    """Queries, keys and values, [tokens, features]."""
    mask: Any
    arguments: dict[str, Any]


@dataclass
class _Trace:
    """One forward pass."""

    calls: list[_AttentionCall] = field(default_factory=list)
    masks: list[tuple[Tensor, Callable[..., Tensor]]] = field(default_factory=list)
    """Each mask that transformers built, with the function of (batch, head, query, key) that defines it."""
    logits: Tensor = field(init=False)


_TRACE: ContextVar[_Trace] = ContextVar("trace")


def _record_mask(*, mask_function: Callable[..., Tensor], dtype: torch.dtype, device: Any, **_: Any) -> Tensor:
    mask = torch.zeros(1, 1, len(_TOKENS), len(_TOKENS), dtype=dtype, device=device)
    _TRACE.get().masks.append((mask, mask_function))
    return mask


def _record_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **arguments: Any
) -> tuple[Tensor, None]:
    query, key, value = (states.transpose(1, 2) for states in (query, key, value))
    if arguments.get("is_causal") is None:
        arguments["is_causal"] = getattr(module, "is_causal", True)
    states = torch.cat([states.flatten(2)[0].float() for states in (query, key, value)], dim=1)
    _TRACE.get().calls.append(_AttentionCall(states, attention_mask, arguments))
    # The zero term propagates a NaN in a token's query or key to that token's output.
    output = value.repeat_interleave(query.shape[2] // value.shape[2], dim=2)
    return output + (0 * states).sum(1).to(output.dtype)[:, None, None], None


AttentionInterface.register(_IMPLEMENTATION, _record_attention)
AttentionMaskInterface.register(_IMPLEMENTATION, _record_mask)


@torch.no_grad()
def probe_architecture(model: Any, config: ModelConfig) -> None:
    """Raise `InvalidInputError`, naming the feature, unless the prefix tree computes `model` exactly."""
    limit = get_length_limit(config)
    max_length = min(limit.token_count if limit else MAX_CONVERSATION_TOKENS, MAX_CONVERSATION_TOKENS)
    implementation = model.config._attn_implementation
    model.set_attn_implementation(_IMPLEMENTATION)
    try:
        feature = (
            _find_attention_feature(model, max_length) or _find_token_mixing(model) or _find_position_feature(model)
        )
    except torch.OutOfMemoryError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
        feature = f"a forward pass that fails with a custom attention function ({type(error).__name__}: {error})"
    finally:
        model.set_attn_implementation(implementation)
    if feature:
        reject_architecture(config, feature)


def _trace_forward(model: Any, tokens: list[int] = _TOKENS, positions: list[int] | None = None) -> _Trace:
    inputs = {"input_ids": tokens} | ({"position_ids": positions} if positions else {})
    tensors = {name: torch.tensor([values], device=model.device) for name, values in inputs.items()}
    with _TRACE.set(trace := _Trace()):
        trace.logits = model(**tensors, use_cache=False, tree=trace).logits[0]
    return trace


def _find_attention_feature(model: Any, max_length: int) -> str | None:
    trace = _trace_forward(model)
    if not trace.calls:
        return "no layer that uses transformers' attention interface (its layers are recurrent, or have their own code)"
    for call in trace.calls:
        for name, value in call.arguments.items():
            if not _is_supported_argument(name, value, max_length):
                return f"{_ARGUMENT_DESCRIPTIONS.get(name, 'an unknown attention option')} (attention argument {name})"
        if call.mask is not None and not any(call.mask is mask for mask, _ in trace.masks):
            return "a position bias or a custom mask added to its attention scores"
        if "tree" not in call.arguments:
            return "layers that do not pass keyword arguments on to their attention function"
    for mask, mask_function in trace.masks:
        if any(call.mask is mask for call in trace.calls) and not _is_causal(mask_function, max_length, mask.device):
            return f"chunked, local or bidirectional attention (its mask is not causal over {max_length} tokens)"
    return None


def _is_supported_argument(name: str, value: Any, max_length: int) -> bool:
    return (
        value is None
        or name in _SUPPORTED_ARGUMENTS
        or (name == "dropout" and value == 0)
        or (name == "is_causal" and bool(value))
        or (name == "sliding_window" and value >= max_length)
    )


def _is_causal(mask_function: Callable[..., Tensor], length: int, device: torch.device) -> bool:
    keys = torch.arange(length, device=device)
    queries = torch.linspace(0, length - 1, 64, device=device).long()[:, None]
    zero = keys.new_zeros(())
    with _ClampedIndexing():
        mask = mask_function(zero, zero, queries, keys)
    return bool((mask == (keys <= queries)).all())


class _ClampedIndexing(TorchFunctionMode):
    """A mask function may look up a table of the probe's few tokens, such as their modality. This extends the table."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__ and isinstance(args[1], tuple):
            table, indices = args
            if all(isinstance(index, Tensor) for index in indices):
                return table[
                    tuple(index.clamp(max=size - 1) for index, size in zip(indices, table.shape, strict=False))
                ]
        return function(*args, **kwargs or {})


def _find_token_mixing(model: Any) -> str | None:
    """Set one token's embedding to NaN. Unlike a finite change, it spreads through any weight, however small."""
    index = len(_TOKENS) // 2
    mixing_modules: list[nn.Module] = []

    def has_spread(states: Any) -> bool:
        states = states[0] if isinstance(states, tuple) else states
        if not isinstance(states, Tensor) or states.shape[:2] != (1, len(_TOKENS)):
            return False
        return int(states[0].isnan().reshape(len(_TOKENS), -1).any(1).sum()) > 1

    def inject_nan(_module: nn.Module, _inputs: Any, embeddings: Tensor) -> Tensor:
        embeddings[:, index] = torch.nan
        return embeddings

    def record_mixing(module: nn.Module, _inputs: Any, output: Any) -> None:
        if not mixing_modules and has_spread(output):
            mixing_modules.append(module)

    hooks = [model.get_input_embeddings().register_forward_hook(inject_nan)]
    hooks += [module.register_forward_hook(record_mixing) for module in model.modules()]
    try:
        logits = _trace_forward(model).logits
    finally:
        for hook in hooks:
            hook.remove()
    if has_spread(logits[None]):
        # The first module whose output has mixed tokens may have received them from its parent.
        names = {module: name for name, module in model.named_modules()}
        name = names[mixing_modules[0]].rpartition(".")[0] if mixing_modules else ""
        return f"recurrent, convolutional or linear-attention layers (tokens mix in {name or 'the model'})"
    return None


def _find_position_feature(model: Any) -> str | None:
    """In a tree, a node's index in the input is not its position."""
    count = len(_TOKENS)
    default, explicit = _trace_forward(model), _trace_forward(model, positions=list(range(count)))
    for expected, actual in zip(default.calls[:_COMPARED_CALL_COUNT], explicit.calls, strict=False):
        if not _is_close(actual.states, expected.states):
            return "positions that do not count from 0"
    for call in _trace_forward(model, _TOKENS[:1] * count, [3] * count).calls[:_COMPARED_CALL_COUNT]:
        if not _is_close(call.states, call.states[:1].expand_as(call.states)):
            return "a position encoding that ignores position_ids"
    return None


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).norm() <= _RELATIVE_TOLERANCE * expected.norm())
