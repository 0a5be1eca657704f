import shutil
from collections import Counter
from contextlib import closing

import pytest

from alambique.data.files.finding import find_files
from alambique.data.rows import corpus as corpus_module
from alambique.data.rows.corpus import Corpus
from alambique.data.rows.readers import Reading
from alambique.data.rows.split import Split, split_off
from alambique.data.tokens.batches import Mixture, Stream
from alambique.data.tokens.shards import Shards
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.data.tokens.train_tokenizer import tokenizer_files, train_tokenizer
from alambique.errors import InputError
from tests.corpora import documents, write_rows


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary(tokenizer_files(train_tokenizer(documents(50), 350)), "test")


@pytest.fixture
def small_blocks(monkeypatch, tmp_path):
    monkeypatch.setattr(corpus_module, "BLOCK_CHARS", 4000)
    monkeypatch.setattr(corpus_module, "TURN_CHARS", 300)
    monkeypatch.setenv("ALAMBIQUE_CACHE", str(tmp_path / "cache"))


def corpus_of(path, name="corpus", **reading):
    return Corpus(name, find_files(str(path)), Reading(**reading))


def training_texts(corpus, split):
    return [document.text for block in corpus.blocks(split.held_out) for document in block.documents]


def mixture(corpus, vocabulary, seed=0):
    return closing(Mixture({"corpus": Stream(Shards(corpus, {}, vocabulary, 16), seed)}, [(0, {"corpus": 1})], 5))


def take(source, steps):
    return [tuple(inputs) for _ in range(steps) for inputs, _ in source.next_batch(0).rows]


def test_validation_comes_from_all_files_and_never_overlaps_training(tmp_path, small_blocks):
    parts = [documents(200, seed, sentences=3) for seed in range(3)]
    for index, part in enumerate(parts):
        write_rows(tmp_path / "data" / f"{index}.jsonl", part + parts[0][:50])
    corpus = corpus_of(tmp_path / "data")
    split = split_off([corpus], [], 10_000)
    valid, training = [document.text for document in split.valid["corpus"]], training_texts(corpus, split)
    assert valid and sorted(valid + training) == sorted({text for part in parts for text in part})
    first_block = {document.text for document in next(corpus.blocks(split.held_out)).documents}
    assert all(first_block & set(part[50:]) or first_block & set(part) for part in parts)
    sampled = {document.text for document in corpus.sample(Counter())}
    assert all(sampled & set(part) for part in parts) and len(sampled) < 200
    split.save(tmp_path / "valid.json")
    assert Split.load(tmp_path / "valid.json") == split


@pytest.mark.parametrize("copies", [1, 3])
def test_one_small_document_is_cut_in_two(tmp_path, copies):
    (text,) = documents(1, sentences=20)
    corpus = corpus_of(write_rows(tmp_path / "a.jsonl", [text] * copies))
    split = split_off([corpus], [], 1000)
    (valid,), (training,) = split.valid["corpus"], training_texts(corpus, split)
    assert f"{training} {valid.text}" == text and len(valid.text) < len(training) / 3


def test_given_validation_text_is_removed_from_training(tmp_path):
    texts = documents(20)
    training, given = (
        corpus_of(write_rows(tmp_path / "a.jsonl", texts)),
        corpus_of(write_rows(tmp_path / "b.jsonl", texts[:5])),
    )
    assert set(training_texts(training, split_off([], [given], 1))) == set(texts[5:])


def test_a_corpus_of_short_documents_says_why_it_is_empty(tmp_path):
    with pytest.raises(InputError, match=r"3 under data\.min_chars.*data\.min_chars=0"):
        split_off([corpus_of(write_rows(tmp_path / "a.jsonl", ["a", "b", "c"]), min_chars=200)], [], 100)


def test_an_epoch_holds_each_row_once_and_a_seed_only_reorders_them(tmp_path, vocabulary, small_blocks):
    texts = documents(120)
    corpus = corpus_of(write_rows(tmp_path / "a.jsonl", texts))
    shards = Shards(corpus, {}, vocabulary, 16)
    made = [shard for index in range(20) if (shard := shards.get(index))]
    rows = [shard.row(index) for shard in made for index in range(len(shard))]
    labels = [int(label) for _, row in rows for label in row]
    decoded = vocabulary.backend.decode(labels, skip_special_tokens=False).split("<|endoftext|>")
    assert len(made) > 8 and sorted(decoded[:-1]) == sorted(texts)
    orders = []
    for seed in (0, 1):
        with mixture(corpus, vocabulary, seed) as source:
            taken = take(source, 2 * len(rows) // 5 + 1)
        orders += [taken[: len(rows)], taken[len(rows) : 2 * len(rows)]]
    assert all(sorted(order) == sorted(tuple(inputs) for inputs, _ in rows) for order in orders)
    assert len(set(map(tuple, orders))) == 4


def test_batches_do_not_depend_on_what_was_tokenised_beforehand(tmp_path, vocabulary, small_blocks):
    corpus = corpus_of(write_rows(tmp_path / "a.jsonl", documents(120)))
    with mixture(corpus, vocabulary) as cold:
        first = take(cold, 1)
        assert len(list((tmp_path / "cache").glob("shards/*/[0-9]*.safetensors"))) in (1, 2)  # One may be made ahead.
        first, position = first + take(cold, 59), cold.position()
        rest = take(cold, 100)
    with mixture(corpus, vocabulary) as warm:
        assert take(warm, 160) == first + rest
    shutil.rmtree(tmp_path / "cache")
    with mixture(corpus, vocabulary) as resumed:
        resumed.seek(position)
        assert take(resumed, 100) == rest


def test_a_damaged_shard_is_made_again(tmp_path, vocabulary, small_blocks):
    shards = Shards(corpus_of(write_rows(tmp_path / "a.jsonl", documents(5))), {}, vocabulary, 16)
    shards.get(0)
    (file,) = (tmp_path / "cache").glob("shards/*/000000.safetensors")
    intact = file.read_bytes()
    file.write_bytes(intact[:-9] + bytes([intact[-9] ^ 1]) + intact[-8:])
    shards.get(0)
    assert file.read_bytes() == intact


def test_a_mixture_keeps_its_shares_stage_by_stage(tmp_path, vocabulary):
    streams = {
        name: Stream(
            Shards(corpus_of(write_rows(tmp_path / f"{name}.jsonl", documents(9, seed)), name), {}, vocabulary, 16), 0
        )
        for seed, name in enumerate("abc")
    }
    source = Mixture(streams, [(0, {"a": 45, "b": 50, "c": 5}), (0.8, {"a": 1, "c": 3})], 2)
    for step in range(100):
        source.next_batch(step / 100)
    assert [cursor["rows"] for cursor in source.position().values()] == pytest.approx([72 + 10, 80, 8 + 30], abs=1)
