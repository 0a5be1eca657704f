"""The files that annotation tools write."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alambique.data.files.finding import find_files
from alambique.data.rows.readers import Reading, read_file
from alambique.decide.rows import read_decisions
from alambique.errors import InputError
from alambique.task.example import read_examples, read_rows_by_flag

# "Paris" stands twice, and only the second is a place.
TEXTS = ["Paris Hilton saw Paris", "nothing here", "# Ana Rui"]
SPANS = [(("PER", 0, 12), ("LOC", 17, 22)), (), (("PER", 2, 5), ("PER", 6, 9))]
ANSWERS = [{"LOC": ["Paris"], "PER": ["Paris Hilton"]}, {"LOC": [], "PER": []}, {"LOC": [], "PER": ["Ana", "Rui"]}]
IOB2 = [["B-PER", "I-PER", "O", "B-LOC"], ["O", "O"], ["O", "B-PER", "B-PER"]]
IOB1 = [["I-PER", "I-PER", "O", "I-LOC"], ["O", "O"], ["O", "I-PER", "B-PER"]]
BILOU = [["B-PER", "L-PER", "O", "U-LOC"], ["O", "O"], ["O", "U-PER", "S-PER"]]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def each(record):
    return [record(text, spans) for text, spans in zip(TEXTS, SPANS, strict=True)]


def triples(spans):
    return [[start, end, kind] for kind, start, end in reversed(spans)]


def objects(spans, start="start", end="end"):
    return [{start: first, end: last, "label": kind} for kind, first, last in spans]


def regions(text, spans):
    return [{"start": start, "end": end, "text": text[start:end], "labels": [kind]} for kind, start, end in spans]


def task(text, *annotations):
    return {"id": 1, "file_upload": "1f-tickets.csv", "data": {"review": text}, "annotations": list(annotations)}


def result(*values, name="q", **more):
    return {"result": [{"from_name": name, "to_name": "text", "value": value} for value in values]} | more


def minimal(number, text, **outputs):
    return {"text": text, "id": number} | outputs | {"annotator": 1, "annotation_id": number, "lead_time": 2.0}


def conll(tags, line, gap="\n"):
    sentences = (enumerate(zip(text.split(), own, strict=True), 1) for text, own in zip(TEXTS, tags, strict=True))
    return gap.join("".join(line.format(*pair, n=n, s=s) for n, pair in own) for s, own in enumerate(sentences))


SPAN_FILES = {
    "doccano.jsonl": lines(each(lambda t, s: {"id": 1, "text": t, "label": triples(s), "Comments": []})),
    "doccano-relations.jsonl": lines(
        each(lambda t, s: {"text": t, "entities": objects(s, "start_offset", "end_offset"), "relations": []})
    ),
    "spacy-pairs.json": json.dumps(each(lambda t, s: [t, {"entities": triples(s)}])),
    "spacy-pairs.jsonl": lines(each(lambda t, s: [t, {"entities": triples(s)}])),
    "spacy-doc.jsonl": lines(each(lambda t, s: {"text": t, "ents": objects(s), "tokens": [{"id": 0}]})),
    "spacy-groups.jsonl": lines(each(lambda t, s: {"text": t, "spans": {"sc": objects(s)}})),
    "prodigy.jsonl": lines(
        [
            *each(
                lambda t, s: {"text": t, "_input_hash": 1, "answer": "accept"} | ({"spans": objects(s)} if s else {})
            ),
            {"text": "bad", "spans": [], "answer": "reject"},
        ]
    ),
    "studio.json": json.dumps(each(lambda t, s: task(t, result(*regions(t, s))))),
    "studio-min.json": json.dumps(each(lambda t, s: minimal(len(t), t, **({"ner": regions(t, s)} if s else {})))),
    "hub.jsonl": lines({"id": "0", "tokens": t.split(), "ner_tags": tags} for t, tags in zip(TEXTS, IOB2, strict=True)),
    "two.conll": conll(IOB2, "{} {}\n"),
    "2003.txt": "-DOCSTART- -X- -X- O\n\n" + conll(IOB1, "{} NN I-NP {}\r\n", "\r\n"),
    "numbered.tsv": "# sent_id = 1\n" + conll(BILOU, "{n}\t{}\t{}\tO\n"),
    "headed.tsv": "token\ttag\n" + conll(IOB2, "{}\t{}\n", "\t\n"),
    "tokens.csv": "Sentence #,Word,Tag\n" + conll(IOB2, "{s},{},{}\n", ""),
    "nlu.yml": 'version: "3.1"\nnlu:\n- synonym: x\n  examples: |\n    - y\n- intent: no\n  examples: |\n'
    '    - [Paris Hilton](PER:ph) saw [Paris]{"entity": "LOC", "value": "p"}\n    - nothing here\n'
    '- intent: no\n  examples:\n  - text: |\n      # [Ana](PER) [Rui][{"entity": "PER"}]\n',
}


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        return str(tmp_path / name)

    return save


@pytest.mark.parametrize("name", SPAN_FILES)
def test_every_format_of_spans_gives_the_same_examples(saved, name):
    path, beside = saved(name, SPAN_FILES[name]), {"intent": "no"} if name == "nlu.yml" else {}
    wanted = [(text, json.dumps(beside | answer)) for text, answer in zip(TEXTS, ANSWERS, strict=True)]
    found = read_examples(path)
    assert [(row.prompt.text, row.answer) for row in found] == wanted and [row.spans for row in found] == SPANS
    assert [tuple(each.parts) for each in read_file(find_files(path)[0], Reading(), Counter())] == wanted


def choice(*labels, **more):
    return result({"choices": list(labels)}, **more)


LABEL_FILES = {
    "fasttext.txt": "__label__a one\n\ntwo __label__b\nthree\n",
    "doccano.jsonl": lines(
        {"id": 1, "text": t, "label": label, "Comments": []}
        for t, label in [("one", ["a"]), ("two", ["b"]), ("three", [])]
    ),
    "studio.json": json.dumps(
        [
            task("one", choice("b"), choice("a"), choice("a"), choice("c"), *[choice("c", was_cancelled=True)] * 2),
            task("skipped", choice(was_cancelled=True)),
            task("two", choice("b", ground_truth=True), choice("a"), choice("a")),
            task("three") | {"predictions": [choice("a")]},
        ]
    ),
    "studio-min.json": json.dumps(
        [
            *(minimal(1, "one", team=label) for label in "aab"),
            minimal(2, "two", team="b"),
            minimal(3, "three") | {"annotation_id": None},
        ]
    ),
    "studio.csv": "annotation_id,annotator,id,team,text\n1,1,1,a,one\n2,1,2,b,two\n,,3,,three\n",
    "spacy.jsonl": lines({"text": t, "cats": {"a": t == "one", "b": t == "two"}} for t in ("one", "two", "three")),
    "prodigy.jsonl": lines(
        {"text": t, "accept": chosen, "answer": "accept"}
        for t, chosen in [("one", ["a"]), ("two", ["b"]), ("three", [])]
    ),
}


@pytest.mark.parametrize("name", LABEL_FILES)
def test_every_format_of_labels_gives_the_same_examples_and_decisions(saved, name):
    path = saved(name, LABEL_FILES[name])
    assert [(row.prompt.text, row.answer) for row in read_examples(path)] == [
        ("one", "a"),
        ("two", "b"),
        ("three", None),
    ]
    assert [(row.state, *row.wanted) for row in read_decisions(path)] == [("one", "a"), ("two", "b"), ("three",)]


@pytest.mark.parametrize(
    ("name", "content", "wanted"),
    [
        ("a.txt", "__label__a __label__b one\n__label__a two\n", ['["a", "b"]', '["a"]']),
        ("a.json", [task("one", choice("a", "b")), task("two", result())], ['["a", "b"]', "[]"]),
        ("a.json", [minimal(1, "one", q={"choices": ["a", "b"]}), minimal(2, "two", q="a")], ['["a", "b"]', '["a"]']),
        ("a.json", [minimal(1, "one", team="a", urgent="no")], ['{"team": "a", "urgent": "no"}']),
        ("a.json", [task("one", result({"text": ["um, uma"]}))], ["um, uma"]),
        ("a.json", [{"id": 1, "text": "one", "label": ["é um só"], "Comments": []}], ["é um só"]),
        ("a.json", [{"text": "to Rio", "cats": ["go"], "entities": [[3, 6, "to"]]}], ['{"cats": "go", "to": ["Rio"]}']),
        (
            "a.json",
            [task("😀 Ana", result({"start": 3, "end": 6, "text": "Ana", "labels": ["P"]}))],
            ['{"P": ["Ana"]}'],
        ),
        (
            "a.json",
            [
                {"text": v, "label": "SPAM", "answer": v, "_view_id": "classification"}
                for v in ("accept", "ignore", "reject")
            ],
            ["true", "false"],
        ),
        ("a.json", [{"text": "😀 Ana viu", "label": [[3, 6, "P"]]}], ['{"P": ["Ana"]}']),
        ("a.json", [{"text": "😀 Ana viu", "label": [[2, 5, "P"]]}], ['{"P": ["Ana"]}']),
        ("a.yml", "nlu:\n- intent: greet\n  examples: |\n    - oi [sic]\n", ["greet"]),
        ("a.json", [{"text": "Ana", "label": "x", "entities": [[0, 3, "P"]]}], ["x"]),
        ("a.tsv", "text\tlabel\n" + "vitamin\tB-12\n" * 60, ["B-12"] * 60),
        ("a.tsv", "text\tlabel\nneeds blood\tO\nhas none\tO\n", ["O", "O"]),
    ],
)
def test_an_answer_takes_the_form_that_its_project_needs(saved, name, content, wanted):
    assert [row.answer for row in read_examples(saved(name, content))] == wanted


def test_offsets_that_cut_words_get_a_warning(saved, caplog):
    read_examples(saved("a.json", [{"text": "Ana viu 北京市", "label": [[0, 3, "P"], [8, 10, "L"]]}]))
    assert not caplog.text
    read_examples(saved("a.json", [{"text": "Ana viu", "label": [[0, 2, "P"]]}]))
    assert "1 of 1 spans start or end inside a word, such as 'An' (row 1)" in caplog.text


def test_one_question_of_several_can_be_picked(saved):
    (row, *_) = read_examples(saved("nlu.yml", SPAN_FILES["nlu.yml"]), {"label": "intent"})
    assert (row.answer, row.answer_role, row.spans) == ("no", "label", ())


def test_a_test_file_that_lacks_a_type_has_the_same_keys(saved):
    specs = {"--data": [saved("a.conll", SPAN_FILES["two.conll"])], "--test": [saved("b.conll", "Ana B-PER\n")]}
    assert read_rows_by_flag(specs, None)["--test"][0].answer == '{"LOC": [], "PER": ["Ana"]}'


def test_of_a_rasa_project_only_its_examples_are_read(saved, tmp_path):
    saved("nlu.yml", SPAN_FILES["nlu.yml"]), saved("stories.yml", "stories: []\n")
    assert len(read_examples(str(tmp_path))) == len(TEXTS)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.json", [{"text": "Ana", "label": [[0, 9, "P"]]}], "row 1: the span 0 to 9 is not within"),
        ("a.json", [task("Ana Rui", result(*regions("Rui Ana", [("P", 0, 3)])))], "covers 'Ana', not 'Rui'"),
        ("a.json", [task("one", result({"x": 1, "rectanglelabels": ["a"]}))], "only choices, text and spans"),
        ("a.json", [task("one", choice("a")), {"id": 2}], "row 2: it is not laid out as the first"),
        ("a.json", [{"tokens": ["Ana"], "ner_tags": [1]}], "holds numbers, and nothing names them"),
        ("a.conll", "Ana B-PER\nviu\n", "line 2: 1 tokens have 0 tags"),
        ("a.json", [{"label": [[0, 1, "P"]]}, {"text": "a", "label": []}], 'row 1: it has no "text"'),
        ("a.yml", "pipeline: []\n", 'no list under "nlu"'),
        ("a.yml", "nlu:\n- intent: a\n  examples: |\n    oi\n", "intent a: .* does not start with a dash"),
    ],
)
def test_a_bad_record_is_named_with_its_cause(saved, name, content, words):
    with pytest.raises(InputError, match=words):
        read_examples(saved(name, content))


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from([None, "A", "B"]), st.lists(st.sampled_from("#éO"), min_size=1)), min_size=1))
def test_tags_give_back_the_entities_that_they_were_made_from(tmp_path_factory, chunks):
    tagged = [
        (w, f"{'I' if n else 'B'}-{kind}" if kind else "O") for kind, words in chunks for n, w in enumerate(words)
    ]
    path = tmp_path_factory.mktemp("tags") / "a.conll"
    path.write_text("".join(f"{word} {tag}\n" for word, tag in tagged), "utf-8")
    (row,) = read_examples(str(path))
    found = [(kind, row.prompt.text[start:end]) for kind, start, end in row.spans]
    assert found == [(kind, " ".join(words)) for kind, words in chunks if kind]
