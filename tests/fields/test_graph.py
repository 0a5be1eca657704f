"""The ONNX graph against transformers and scikit-learn, and the cut vocabulary against the whole one."""

import json

import numpy as np
import pytest
import torch
import transformers
from scipy import sparse
from scipy.stats import entropy
from sklearn.preprocessing import normalize
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from alambique.fields.encoder import load_encoder
from alambique.fields.graph import Graph
from alambique.fields.linear import Linear, Table
from alambique.fields.linear_graph import add_linear
from alambique.fields.network_graph import add_encoder
from alambique.fields.terms import SMOOTHING, telling_weights
from alambique.fields.vocabulary import cut_tokenizer
from alambique.runtime.student import open_session, token_inputs
from alambique.runtime.words import split_words, word_keys
from tests.encoders import word_pieces
from tests.stand_in_teacher import sentences

SHAPE = {
    "vocab_size": 200,
    "hidden_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 3,
    "initializer_range": 0.1,
}


def pieces():
    (tokenizer := word_pieces()).no_truncation()
    return tokenizer


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "Roberta", "XLMRoberta", "MPNet"])
def test_the_int8_graph_gives_the_states_of_transformers(family, tmp_path):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SHAPE, intermediate_size=128, hidden_dim=128)
    model = getattr(transformers, f"{family}ForMaskedLM")(config).eval()
    if family == "MPNet":  # At its first size, the bias would be lost in the rounding.
        model.mpnet.encoder.relative_attention_bias.weight.data *= 30
    model.save_pretrained(tmp_path)
    encoder, text = (
        load_encoder(tmp_path, json.loads((tmp_path / "config.json").read_bytes()), 2, None),
        "play some jazzy song, now",
    )
    given = token_inputs(pieces(), text, words := split_words(text), 64)
    _, middle, top, _ = (
        each[0].detach() for each in model(torch.tensor(given["tokens"]), output_hidden_states=True).hidden_states
    )
    encoded = add_encoder(graph := Graph(), encoder)
    graph.output("vectors", encoded.vectors, "words", 128)
    graph.output("sentence", encoded.sentence, 1, 64)
    vectors, sentence = map(
        torch.tensor, open_session(graph.serialised()).run(None, given | {"word_keys": word_keys(text, words)})
    )
    # The third word is the tokens jazz and ##y.
    pairs = [
        (vectors[0, :64], top[1]),
        (vectors[2, :64], top[3:5].sum(0)),
        (vectors[-1, 64:], middle[-2]),
        (sentence[0], top.sum(0)),
    ]
    assert all(torch.cosine_similarity(ours, theirs, 0) > 0.998 for ours, theirs in pairs)


@pytest.mark.parametrize("size", [8, 16, 23])
def test_each_token_of_a_long_text_is_taken_from_one_window(size):
    text = " ".join(map(str, range(60)))
    given, whole = (token_inputs(pieces(), text, split_words(text), each) for each in (size, 1000))
    assert given["tokens"].shape[1] == size and (given["tokens"][:, [0, -1]] == [2, 3]).all()
    assert given["tokens"].flatten()[given["token_places"]].tolist() == whole["tokens"][0, 1:-1].tolist()


def test_the_sparse_graph_is_the_scaled_counts_times_the_weights():
    rng = np.random.default_rng(0)
    weights = sparse.random_array((40, 6), density=0.3, rng=rng, format="csr")
    table, bias = Table(np.arange(40), weights, rng.uniform(1, 3, 40)), rng.normal(size=6).astype("f")
    add_linear(graph := Graph(), Linear(table, bias, None, np.zeros((1, 1))))
    keys, counts = np.array([*range(0, 40, 3), 99]), rng.integers(1, 4, 15)
    (found,) = open_session(graph.serialised()).run(None, {"text_keys": keys, "text_counts": counts})
    features = np.zeros(40)
    features[keys[:-1]] = (1 + np.log(counts[:-1])) * table.worth[keys[:-1]]
    features[::2], features[1::2] = normalize([features[::2], features[1::2]])
    np.testing.assert_allclose(found, features @ weights + bias, atol=0.01)


def test_a_term_weighs_the_root_of_its_labels_divergence():
    rng = np.random.default_rng(0)
    present, labels = rng.random((30, 50)) < 0.1, np.eye(5)[rng.integers(0, 4, 50)]  # No row has the last label.
    smoothed = present @ labels + SMOOTHING * labels.mean(0)
    found = telling_weights(sparse.csr_array(present.astype("f")), sparse.csr_array(labels))
    np.testing.assert_allclose(found**2, entropy(smoothed, labels.mean(0), axis=1), atol=1e-5)


@pytest.mark.parametrize("kind", ["WordPiece", "Unigram"])
def test_a_cut_vocabulary_splits_the_task_s_texts_as_before(kind):
    ours, others = sentences(60), [f"{word}{n} ωμέγα{word}" for n in range(300) for word in ("щука", "kalb", "zwölf")]
    tokenizer, special = Tokenizer(getattr(models, kind)()), ["<s>", "</s>", "[UNK]"]
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace() if kind == "Unigram" else pre_tokenizers.Whitespace()
    options = {"unk_token": "[UNK]"} if kind == "Unigram" else {}
    tokenizer.train_from_iterator(
        ours + others, getattr(trainers, f"{kind}Trainer")(vocab_size=400, special_tokens=special, **options)
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    size = tokenizer.get_vocab_size() - 15
    cut = Tokenizer.from_str(cut_tokenizer(tokenizer, ours, size))
    assert cut.get_vocab_size() == size and all(
        cut.encode(text).tokens == tokenizer.encode(text).tokens for text in ours
    )
    assert cut.id_to_token(cut.encode("щука").ids[-1]) == "</s>"
