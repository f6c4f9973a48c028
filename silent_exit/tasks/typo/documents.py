"""A corpus of sentences, and the documents with planted typos that are sampled from it."""

import functools
import random
import re
import unicodedata
import zlib
from dataclasses import dataclass
from pathlib import Path

from silent_exit.errors import InvalidInputError

BUILT_IN_CORPUS = Path(__file__).with_name("corpus.txt")
MAX_CORPUS_BYTES = 50_000_000
MAX_SENTENCE_LENGTH = 2000
HELD_OUT_ONE_IN = 5
WORD = re.compile(r"[^\W\d_]+")


@dataclass(frozen=True)
class Document:
    clean: tuple[str, ...]
    corrupted: tuple[str, ...]


@dataclass(frozen=True)
class Corpus:
    """Sentences that can take a typo, split so that training and held-out documents share none."""

    name: str
    training: tuple[str, ...]
    held_out: tuple[str, ...]
    words: frozenset[str]

    def check_size(self, n_lines: int) -> None:
        if len(self.held_out) < n_lines:
            raise InvalidInputError(
                f"{self.name} has {len(self.training) + len(self.held_out)} different sentences that can take a typo, "
                f"and documents of {n_lines} lines need {n_lines * HELD_OUT_ONE_IN}, as one in {HELD_OUT_ONE_IN} is "
                "held out. Add sentences, one a line, or lower env.n_lines."
            )

    def sample_document(self, seed: int, n_lines: int, k_typos: int, held_out: bool = False) -> Document:
        rng = random.Random(seed)
        clean = rng.sample(self.held_out if held_out else self.training, n_lines)
        corrupted = list(clean)
        for line in rng.sample(range(n_lines), k_typos):
            corrupted[line] = _swap_letters(clean[line], rng.choice(_find_swap_offsets(clean[line], self.words)))
        return Document(tuple(clean), tuple(corrupted))


def _swap_letters(text: str, offset: int) -> str:
    return text[:offset] + text[offset + 1] + text[offset] + text[offset + 2 :]


def _find_swap_offsets(sentence: str, words: frozenset[str], first_only: bool = False) -> list[int]:
    """The offsets at which two adjacent letters of a word can be swapped without making a word of the corpus."""
    offsets = []
    for match in WORD.finditer(sentence):
        for offset in range(len(match[0]) - 1):
            if _swap_letters(match[0], offset).casefold() not in words:
                offsets.append(match.start() + offset)
                if first_only:
                    return offsets
    return offsets


def get_corpus_path(setting: str) -> Path:
    return Path(setting).expanduser() if setting else BUILT_IN_CORPUS


def load_corpus(setting: str = "") -> Corpus:
    """The corpus that `env.corpus` names."""
    path = get_corpus_path(setting)
    if not path.is_file():
        raise InvalidInputError(f"env.corpus: there is no file {path}. Pass a text file with one sentence a line.")
    status = path.stat()
    if status.st_size > MAX_CORPUS_BYTES:
        raise InvalidInputError(f"The corpus {path} is over {MAX_CORPUS_BYTES // 10**6} MB. Use a sample of it.")
    return _read_corpus(path, status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=4)
def _read_corpus(path: Path, *_cache_key: int) -> Corpus:
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise InvalidInputError(f"The corpus {path} is not UTF-8 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise InvalidInputError(f"The corpus {path} is not UTF-8 text. Save it as UTF-8.")
    lines = [" ".join(line.split()) for line in text.splitlines()]
    if long_line := next((number for number, line in enumerate(lines, 1) if len(line) > MAX_SENTENCE_LENGTH), None):
        raise InvalidInputError(
            f"Line {long_line} of the corpus {path} is over {MAX_SENTENCE_LENGTH} characters. Put one sentence a line."
        )
    words = frozenset(word.casefold() for word in set(WORD.findall(text)))
    # Sentences that differ in case alone are one sentence: they must not fall on both sides of the split.
    sentences = {line.casefold(): line for line in sorted(lines)}
    usable = [line for line in sentences.values() if _find_swap_offsets(line, words, first_only=True)]
    # Ordered by content, so that the split does not depend on the order of the file.
    usable.sort(key=lambda line: zlib.crc32(line.encode()))
    split = len(usable) // HELD_OUT_ONE_IN
    name = "The built-in corpus" if path == BUILT_IN_CORPUS else f"The corpus {path}"
    return Corpus(name, tuple(usable[split:]), tuple(usable[:split]), words)
