"""What ``swiglu-mlx lora`` trains on: which tokens count, and what it says about the data."""

import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from mlx_lm.utils import load_tokenizer
from tokenizers.processors import TemplateProcessing

from swiglu_mlx.cli import data, main, options
from tests.cli.runs import configure, write_data, write_records

CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ ARGUMENTS }}{% endfor %}"


def template(body="{{ m.content }}" + CALLS, prompt="", end="<end>", arguments=" | tojson"):
    return (
        f"{{% for m in messages %}}<{{{{ m.role }}}}>{body}{end}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<assistant>{prompt}{{% endif %}}"
    ).replace("ARGUMENTS", f"c.function.arguments{arguments}")


# Each has a habit of some real model's template.
TEMPLATES = {
    "plain": template(),
    "prompt that is no start of the chat": template(prompt="<think>"),
    "arguments as a string": template(arguments=" + ''"),
    "last turn ends in its own way": template(
        end="{{ '<end>' if loop.last and m.role == 'assistant' else '<next>' }}"
    ),
    "earlier reasoning dropped": template(
        "{{ m.content if loop.last else m.content.split('</think>')[-1] }}" + CALLS
    ),
}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments):
    calls = [{"type": "function", "function": {"name": "add", "arguments": arguments}}]
    return say("assistant", None, tool_calls=calls)


CHAT = [
    say("system", "Yes"),
    say("user", "Yes"),
    say("assistant", "Yes"),
    say("user", "Sum?"),
    call({"a": 1}),
    say("tool", "2"),
    say("assistant", "No"),
]


@pytest.fixture(scope="module")
def tokenizer(folders):
    return load_tokenizer(folders[0])


@pytest.fixture
def rows_of(lora, tokenizer, monkeypatch):
    def rows_of(records, *flags, chat_template=TEMPLATES["plain"]):
        monkeypatch.setattr(tokenizer._tokenizer, "chat_template", chat_template)
        if isinstance(records, bytes):
            write_records()
            Path("rows/train.jsonl").write_bytes(records)
        else:
            write_records(train=records)
        return data.load(options.parse([*lora[1:], "--data", "rows", *flags]), tokenizer)["train"]

    return rows_of


@pytest.fixture
def counted(rows_of, tokenizer):
    """Each run of counted tokens in a chat, as text."""

    def counted(messages, *flags, **more):
        [row] = rows_of([{"messages": messages}], *flags, **more)
        tokens = tokenizer.convert_ids_to_tokens(row.ids.tolist())
        text = "".join(t if counts else "\0" for t, counts in zip(tokens, row.counts, strict=True))
        return re.findall("[^\0]+", text)

    return counted


@pytest.mark.parametrize("name", TEMPLATES)
def test_whole_answers_count_with_their_end_tokens(counted, name):
    text = TEMPLATES[name]
    end = "<next>" if "<next>" in text else "<end>"
    assert counted(CHAT, "--mask-prompt", chat_template=text) == ["No<end>"]
    every_turn = [f"Yes{end}", f'add{{"a": 1}}{end}', "No<end>"]
    assert counted(CHAT, "--assistant-only", chat_template=text) == every_turn


def test_a_turn_counts_as_the_template_rewrites_it(counted):
    chat = 2 * [say("user", "Hi"), say("assistant", "<think>Hm</think>Yes")]
    text = TEMPLATES["earlier reasoning dropped"]
    found = counted(chat, "--assistant-only", chat_template=text)
    assert found == ["Yes<end>", "<think>Hm</think>Yes<end>"]
    assert counted(chat[:3], "--mask-prompt", chat_template=text) == ["<user>Hi<end>"]


def test_a_mistyped_role_is_refused_but_a_role_of_its_own_is_not(counted):
    assert counted([say("Ann", "Hi"), CHAT[2]], "--mask-prompt") == ["Yes<end>"]
    with pytest.raises(SystemExit, match="received 'User '"):
        counted([say("User ", "Hi"), CHAT[2]], "--mask-prompt")


def test_a_turn_of_weight_0_does_not_count(counted):
    chat = [say("user", "Hi"), say("assistant", "No", weight=0), *CHAT[1:3]]
    assert counted(chat, "--assistant-only") == ["Yes<end>"]


@pytest.mark.parametrize("between", [say("tool", ""), say("user", ""), None])
def test_answers_stay_apart_with_nothing_said_between(counted, between):
    text = template("{{ '<think>' if loop.last }}{{ m.content }}", prompt="<think>")
    first = say("assistant", "No", weight=int(bool(between)))
    chat = [*filter(None, [CHAT[1], first, between, CHAT[2]])]
    expected = ["No<end>", "Yes<end>"] if between else ["Yes<end>"]
    assert counted(chat, "--assistant-only", chat_template=text) == expected
    assert counted(chat, "--mask-prompt", chat_template=text) == ["Yes<end>"]


def test_a_template_that_shows_only_the_first_call_is_refused(counted):
    two_calls = say("assistant", None, tool_calls=2 * CHAT[4]["tool_calls"])
    text = template("{{ 2 * m.tool_calls[0].function.name if m.tool_calls else m.content }}")
    with pytest.raises(SystemExit, match="leaves out a tool call in message 2"):
        counted([CHAT[3], two_calls], chat_template=text)


def test_a_tokenizer_that_gives_no_offsets_counts_the_same(counted, tokenizer, monkeypatch):
    expected = counted(CHAT, "--assistant-only")
    monkeypatch.setattr(type(tokenizer._tokenizer("a")), "is_fast", False)
    assert counted(CHAT, "--assistant-only") == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (template("{{ messages[1].content | length }}{{ m.content }}" + CALLS), "cannot find the"),
        (template(end="{{ '<end>' if loop.last else '<next>' }}"), "hides where message 3 is"),
        (template("{{ m.content }}"), "leaves out a tool call in message 5"),
        (template("{{ m.content if m.role != 'tool' }}" + CALLS), "out the 'tool' message 6"),
    ],
)
def test_a_template_that_hides_turns_is_refused(counted, text, expected):
    chat = [CHAT[0], say("user", "Hello"), *CHAT[2:]]
    with pytest.raises(SystemExit, match=f"line 1 .*{expected}"):
        counted(chat, "--assistant-only", chat_template=text)


@pytest.mark.parametrize("name", ["plain", "arguments as a string"])
def test_exported_forms_give_the_tokens_of_the_plain_one(rows_of, name):
    parts = [{"type": "text", "text": text} for text in ("Su", "m?")]
    exported = [say("user", parts, tool_calls=None), call('{"a":1}')]
    records = [{"messages": CHAT[3:5]}, {"messages": exported, "tools": []}]
    text = "{{ 'Tools:' if tools is not none }}" + TEMPLATES[name]
    plain, other = rows_of(records, chat_template=text)
    assert other.ids.tolist() == plain.ids.tolist()


def test_a_text_has_one_start_and_one_end(rows_of, folders, lora):
    tokenizer = load_tokenizer(folders[0], {"bos_token": "<s>"})
    start = tokenizer.bos_token_id
    backend = tokenizer._tokenizer.backend_tokenizer
    backend.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", start)])
    flags = write_records(train=[{"text": text} for text in ("a", "<s>a", "<s>a<end>")])
    rows = data.load(options.parse([*lora[1:], *flags]), tokenizer)["train"]
    assert [tokenizer.convert_ids_to_tokens(row.ids) for row in rows] == [["<s>", "a", "<end>"]] * 3


def test_a_file_saved_on_windows_gives_the_same_rows(rows_of):
    rows = rows_of(b'\xef\xbb\xbf{"text": "a"}\r\n\r\n{"text": "bc"}\r\n')
    expected = rows_of([{"text": "a"}, {"text": "bc"}])
    assert [row.ids.tolist() for row in rows] == [row.ids.tolist() for row in expected]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (b"a,b", "JSONDecodeError"),
        (b'{"text": "\xe9"}', "in UTF-8"),
        (b"[1]", "expected a JSON object"),
        (b'{"txt": "a"}', r"received \['txt'\]"),
        (b'{"text": "a"}', "has no prompt to mask"),
        (b'{"prompt": "a", "completion": null}', "text as the assistant's 'content'"),
        (b'{"messages": [{"from": "human"}]}', "have a 'role'"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "no message has the role"),
        (b'{"messages": [{"role": "gpt", "content": "a"}]}', "one of the roles .* received 'gpt'"),
        (json.dumps({"messages": [call("{a")]}).encode(), "JSONDecodeError"),
    ],
)
def test_a_bad_row_is_refused_with_its_file_and_line(rows_of, line, expected):
    with pytest.raises(SystemExit, match=rf"rows/train\.jsonl, line 3 .*{expected}"):
        rows_of(b'{"prompt": "a", "completion": "b"}\n\n' + line, "--assistant-only")


def test_the_run_first_says_what_it_trains_on(lora, capsys):
    flags = write_data([(10, 5), (18, 6), (30, 2)])
    main([*lora, *flags, "--max-seq-length", "20", "--batch-size", "2"])
    before_training = capsys.readouterr().out.partition("train_loss")[0]
    for expected in (
        "train: 3 rows, in which 7 of 55 tokens count",
        "3 iterations make 1.50 epochs",
        "cuts 2 rows short, and loses 6 tokens that would count",
        "1 rows have no token that counts",
        "valid: no rows",
    ):
        assert before_training.count(expected) == 1
    with pytest.raises(SystemExit, match="no token of the train data counts"):
        main([*lora, *flags, "--max-seq-length", "10"])


def test_mask_prompt_says_what_it_leaves_out(lora, rows_of):
    rows = rows_of([{"messages": CHAT}, {"messages": CHAT[:4]}], "--mask-prompt")
    lines = "".join(data.describe("train", rows, options.parse([*lora[1:], "--mask-prompt"])))
    assert "leaves out 3 earlier assistant turns" in lines
    assert "in 1 rows, the last message counts but is not the assistant's" in lines


class Split(list):
    split = "train"


def test_the_nulls_that_fill_a_data_set_are_not_trained_on(rows_of, tokenizer, monkeypatch):
    [plain] = rows_of([{"messages": CHAT[3:5]}])
    filled = Split([{"messages": [CHAT[3], call({"a": 1, "b": None})]}])
    hub = SimpleNamespace(load_dataset=lambda name, split: filled if split else {"train": filled})
    monkeypatch.setitem(sys.modules, "datasets", hub)
    configure(hf_dataset={"path": "calls"})
    settings = options.parse(["-c", "base.yaml", "--train"])
    assert data.load(settings, tokenizer)["train"][0].ids.tolist() == plain.ids.tolist()
    assert settings.hf_dataset == {"path": "calls"}  # as they are saved, and may be used again
    with pytest.raises(SystemExit, match="needs a test_split"):
        data.load(options.parse(["-c", "base.yaml", "--test"]), tokenizer)


def test_data_sets_from_the_hub_are_joined_and_masked(lora, tokenizer, monkeypatch):
    hub = SimpleNamespace(load_dataset=lambda name, split: Split([{"q": "Hi", "a": name}]))
    monkeypatch.setitem(sys.modules, "datasets", hub)
    features = {"prompt_feature": "q", "completion_feature": "a"}
    configure(hf_dataset=[{"path": name, **features} for name in ("x", "yy")], mask_prompt=True)
    rows = data.load(options.parse(["-c", "base.yaml", "--train"]), tokenizer)["train"]
    assert [row.counts.sum() for row in rows] == [2, 3]


def test_the_examples_and_each_format_in_the_docs_load(rows_of):
    root = Path(__file__).parents[2]
    page = (root / "docs/fine-tuning.md").read_text()
    formats = re.search(r"```json\n(.*?)```", page, re.DOTALL)[1]
    assert len(rows_of(formats.encode())) == 4
    assert len(rows_of((root / "examples/lighthouse/train.jsonl").read_bytes())) == 32
