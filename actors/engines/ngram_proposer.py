"""Draft tokens for speculative decoding, from n-grams in the prompt and in other episodes' messages.

The engine accepts a draft token only if it samples the same token, so the distribution is unchanged.
"""

from collections import defaultdict
from collections.abc import Sequence

_MAX_DRAFT_TOKENS = 24
# Each n-gram source: whether it covers one group's text or all groups' messages, and its n.
_SOURCES = ((True, 4), (True, 2), (False, 2), (False, 1))
_MAX_NGRAM = 4
_PRIOR_TRIAL_COUNT = 2


class NgramProposer:
    def __init__(self) -> None:
        self._next_token: dict[tuple[int, ...], int] = {}
        self._indexed_groups: set[int] = set()
        # [hits, trials] per source, and per source and preceding token: a line is copied, but its number is not.
        self._source_counts = [[1.6, 2.0], [1.4, 2.0], [1.0, 2.0], [0.5, 2.0]]
        self._token_counts: defaultdict[tuple[int, int], list[float]] = defaultdict(lambda: [0.0, 0.0])

    @staticmethod
    def _build_keys(group: int, recent: Sequence[int]) -> list[tuple[int, ...]]:
        return [(group if is_per_group else -1, *recent[-length:]) for is_per_group, length in _SOURCES]

    def index_prompt(self, group: int, tokens: Sequence[int]) -> None:
        if group not in self._indexed_groups:
            self._indexed_groups.add(group)
            for index in range(_MAX_NGRAM, len(tokens)):
                for key in self._build_keys(group, tokens[index - _MAX_NGRAM : index])[:2]:
                    self._next_token[key] = tokens[index]

    def observe(self, group: int, context: Sequence[int], token: int) -> None:
        """Update the n-gram table and each source's acceptance counts with a sampled `token`."""
        for source, key in enumerate(self._build_keys(group, context[-_MAX_NGRAM:])):
            if (proposal := self._next_token.get(key)) is not None:
                for counts in (self._source_counts[source], self._token_counts[source, context[-1]]):
                    counts[0] += proposal == token
                    counts[1] += 1
            self._next_token[key] = token

    def propose(
        self, group: int, context: Sequence[int], min_acceptance_probability: float, max_tokens: int
    ) -> list[int]:
        """The longest draft whose estimated joint acceptance probability is at least `min_acceptance_probability`."""
        recent, draft, probability = list(context[-_MAX_NGRAM:]), list[int](), 1.0
        while len(draft) < min(max_tokens, _MAX_DRAFT_TOKENS):
            best_rate, proposal = 0.0, -1
            for source, key in enumerate(self._build_keys(group, recent)):
                if (candidate := self._next_token.get(key)) is not None:
                    (hits, trials) = self._token_counts[source, recent[-1]]
                    (source_hits, source_trials) = self._source_counts[source]
                    rate = (hits + _PRIOR_TRIAL_COUNT * source_hits / source_trials) / (trials + _PRIOR_TRIAL_COUNT)
                    if rate > best_rate:
                        best_rate, proposal = rate, candidate
            probability *= best_rate
            if probability < min_acceptance_probability:
                break
            draft.append(proposal)
            recent.append(proposal)
        return draft
