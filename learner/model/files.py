"""The location of a model's files, and its context length. No torch."""

import os

import huggingface_hub
from huggingface_hub import errors

from learner.model.architecture import get_length_limit, read_model_config
from learner.model.tiny import get_tiny_model_directory
from silent_exit.config.run import TINY_MODEL
from silent_exit.errors import InvalidInputError

# vLLM does not start unless its cache can hold the longest conversation, so the length is bounded.
MAX_CONVERSATION_TOKENS = 32_768
_METADATA_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]
_IGNORED_FILES = ["*/*", "consolidated*"]


def get_model_directory(model: str, weights: bool = True) -> str:
    """A local directory with the model, downloaded if necessary. Without `weights`, only its config and tokenizer."""
    if model == TINY_MODEL:
        return get_tiny_model_directory()
    if os.path.isdir(model_directory := os.path.expanduser(model)):
        if not os.path.isfile(os.path.join(model_directory, "config.json")):
            raise InvalidInputError(f"model={model} is not a model directory: it has no config.json.")
        return model_directory
    patterns = _METADATA_FILES + ["*.safetensors"] * weights
    try:
        return str(huggingface_hub.snapshot_download(model, allow_patterns=patterns, ignore_patterns=_IGNORED_FILES))
    except errors.GatedRepoError:
        raise InvalidInputError(
            f"{model} is gated: accept its licence at huggingface.co/{model}, and set HF_TOKEN."
        ) from None
    except errors.RepositoryNotFoundError, errors.HFValidationError:
        raise InvalidInputError(
            f"There is no model {model}, as a directory or on the hub (a private one needs HF_TOKEN)."
        ) from None
    except errors.LocalEntryNotFoundError, errors.HfHubHTTPError:
        raise InvalidInputError(
            f"The model {model} is not on this machine, and could not be downloaded from the hub."
        ) from None


def get_context_length(model_directory: str) -> int:
    """The longest conversation that we can compute: the model's own limit, or a lower one of ours."""
    tree_limit = get_length_limit(read_model_config(model_directory))
    limits = (get_max_positions(model_directory), tree_limit and tree_limit.token_count, MAX_CONVERSATION_TOKENS)
    return min(int(limit) for limit in limits if limit)


def get_max_positions(model_directory: str) -> int | None:
    """The model's own limit on the length of a conversation."""
    config = read_model_config(model_directory)
    return config.get("max_position_embeddings") or config.get("n_positions")
