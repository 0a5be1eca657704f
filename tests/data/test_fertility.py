import pytest
from tokenizers import Tokenizer

from alambique.data.tokens.train_tokenizer import shrunk, train_tokenizer
from tests.commands import alambique, refused
from tests.corpora import documents, write_rows


@pytest.mark.parametrize("size", [257, 258, 300, 371])
def test_a_shrunk_tokenizer_is_the_one_that_training_stops_at(size):
    assert shrunk(train_tokenizer(documents(50), 400), size).to_str() == train_tokenizer(documents(50), size).to_str()


def test_the_smallest_size_within_every_limit_is_written(corpus, tmp_path):
    texts = {"pt": documents(9, seed=3), "en": ["The still is made of copper."]}
    valid = [word for name in texts for word in ("--valid", write_rows(tmp_path / f"{name}.jsonl", texts[name]))]
    command = "tokenizer", "--data", corpus, *valid, "--vocab-size", "260,330", "--vocab-size", 380, "--json"
    failed = alambique(*command, "--max-fertility", 0.5, "--out", tmp_path / "t", expect=1).json
    assert not (tmp_path / "t").exists()
    limit = failed["sizes"][1]["fertility"]["pt.jsonl"]
    result = alambique(*command, "--max-fertility", limit, "--max-fertility", 9, "--out", tmp_path / "t").json
    assert [each["fits"] for each in result["sizes"]] == [False, True, True]
    written = Tokenizer.from_file(str(tmp_path / "t" / "tokenizer.json"))
    assert written.get_vocab_size() == result["vocab_size"] == 330
    assert sum(len(written.encode(text)) for text in texts["pt"]) / len(" ".join(texts["pt"]).split()) == limit
    assert "several sizes need limits" in refused(*command, "--out", tmp_path / "u")


def test_eval_gives_the_fertility_of_any_model(trained, tmp_path):
    texts = documents(4, seed=3)
    (result,) = alambique("eval", trained, "--text", write_rows(tmp_path / "t.jsonl", texts), "--json").json["results"]
    tokenizer = Tokenizer.from_file(str(trained / "model" / "tokenizer.json"))
    assert result["fertility"] == sum(len(tokenizer.encode(text)) for text in texts) / len(" ".join(texts).split())
