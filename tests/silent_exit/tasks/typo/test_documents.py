import hashlib
import re
import unicodedata

import pytest

from silent_exit import TypoEnv
from silent_exit.errors import InvalidInputError
from silent_exit.tasks.typo import documents
from silent_exit.tasks.typo.documents import load_corpus

SENTENCES = [f"Le café numéro {number} était fermé." for number in range(60)]


def save_corpus(tmp_path, data, name="corpus.txt"):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return str(tmp_path / name)


def test_a_typo_swaps_two_adjacent_different_letters_and_makes_no_word():
    corpus = load_corpus()
    words = set(re.findall("[a-z]+", documents.BUILT_IN_CORPUS.read_text().lower()))
    for seed in range(300):
        document = corpus.sample_document(seed, 10, 4)
        changed = [pair for pair in zip(document.clean, document.corrupted, strict=True) if pair[0] != pair[1]]
        assert len(set(document.clean)) == 10 and len(changed) == 4
        for clean, corrupted in changed:
            first, second = [index for index, (a, b) in enumerate(zip(clean, corrupted, strict=True)) if a != b]
            assert second == first + 1 and clean[first : second + 1].isalpha()
            assert corrupted[first : second + 1] == clean[second] + clean[first]
            assert len([word for word in re.findall("[a-z]+", corrupted.lower()) if word not in words]) == 1


def test_training_and_held_out_documents_share_no_sentence():
    corpus = load_corpus()
    training, held_out = (
        {line for seed in range(300) for line in corpus.sample_document(seed, 10, 4, side).clean}
        for side in (False, True)
    )
    assert training and held_out and not training & held_out


def test_a_document_depends_on_its_seed_alone():
    used = TypoEnv(gate="zero", damage_penalty=0.4)
    used.reset(seed=1)
    used.step("FIX 1: x")
    assert used.reset(seed=7) == TypoEnv().reset(seed=7) != TypoEnv().reset(seed=8)


def test_the_prompts_that_the_warm_start_learned_from_have_not_changed():
    env = TypoEnv(instructions="brief")
    prompts = [env.reset(seed=seed, options={"held_out": seed % 2})[0] for seed in range(200)]
    assert hashlib.sha256(repr(prompts).encode()).hexdigest().startswith("23b54f5e1b107e0c")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + "\r\n".join(SENTENCES),
        "\n\n".join(f"  {line}\t" for line in reversed(SENTENCES)),
        "\r".join(SENTENCES * 2),
        unicodedata.normalize("NFD", "\n".join(SENTENCES)).replace(" ", "\xa0"),
    ],
    ids=["windows", "padded and reordered", "repeated", "decomposed"],
)
def test_a_corpus_gives_the_same_documents_however_it_was_saved(tmp_path, text):
    clean = TypoEnv(corpus=save_corpus(tmp_path, "\n".join(SENTENCES), "clean.txt"))
    assert TypoEnv(corpus=save_corpus(tmp_path, text)).reset(seed=3) == clean.reset(seed=3)


def test_sentences_that_differ_in_case_or_can_take_no_typo_do_not_count(tmp_path):
    corpus = load_corpus(save_corpus(tmp_path, "The cat.\nTHE CAT.\n1 2 3\naa a\non\nno"))
    assert corpus.training + corpus.held_out == ("The cat.",)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "has 0 different sentences"),
        ("\n".join(SENTENCES[:49]), "has 49 .* need 50"),
        ("\n".join(SENTENCES).encode("cp1252"), "not UTF-8"),
        ("Plain words.".encode("utf-16-le"), "not UTF-8"),
        ("Short.\n" + "word " * 500, "Line 2 .* one sentence a line"),
    ],
)
def test_a_corpus_that_cannot_serve_is_rejected_with_its_cause(tmp_path, data, cause):
    with pytest.raises(InvalidInputError, match=cause):
        TypoEnv(corpus=save_corpus(tmp_path, data))


def test_a_missing_or_huge_corpus_is_rejected_unread(tmp_path):
    with pytest.raises(InvalidInputError, match="no file"):
        load_corpus(str(tmp_path / "missing.txt"))
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(documents.MAX_CORPUS_BYTES + 1)
    with pytest.raises(InvalidInputError, match="Use a sample"):
        load_corpus(str(tmp_path / "huge.txt"))
