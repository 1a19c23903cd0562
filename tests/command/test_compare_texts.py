"""`hybridattn compare` on a prompt or a text file."""

import string

import pytest
import tokenizers
import torch
import transformers
from command_support import TINY, assert_refused, compare, measure_here

from hybridattn.cli import comparison, comparison_view, inputs, measurement, text
from hybridattn.cli.job import CommandError, Job

CONTEXT = 64
LINES = ["Première ligne,", "", "and a [bold]second."]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A checkpoint whose tokens are single characters."""
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    config = transformers.DeepseekV3Config(
        **TINY, kv_lora_rank=32, q_lora_rank=16, initializer_range=0.3, max_position_embeddings=CONTEXT
    )
    config.eos_token_id = None
    transformers.DeepseekV3ForCausalLM(config).save_pretrained(folder)
    letters = tokenizers.models.BPE({letter: at for at, letter in enumerate(string.printable[:96])}, [])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters))
    tokenizer.chat_template = "Q:{{ messages[0].content }} A:"
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def quick_and_wide(monkeypatch):
    monkeypatch.setattr(measurement, "_MOST_PREFILLS", 1)
    monkeypatch.setenv("COLUMNS", "300")


def result_of(folder, words, **options):
    job = Job(str(folder), **{"steps": 2, "new_tokens": 4, "dtype": "float32", "text": words} | options)
    return comparison.summarise(job, measure_here(job, False), measure_here(job, True))


def test_perplexity_and_continuation_are_the_models_own(folder, monkeypatch, capsys):
    monkeypatch.setattr(text, "_SCORED_AT_ONCE", 8)
    words = "A text that is scored in several chunks."
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(words, return_tensors="pt").input_ids
    perplexity = model(ids, labels=ids).loss.exp().item()
    for _ in range(4):
        ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(2)], 1)

    result = result_of(folder, words, batch=2)
    assert (result["agree"], result["tokens"], result["text_cut"]) == (True, len(words), None)
    for side in ("stock", "patched"):
        assert result[side]["perplexity"] == pytest.approx(perplexity, rel=1e-4)
        assert result[side]["continuation"] == tokenizer.decode(ids[0, -4:])
    comparison_view.show(result)
    assert f"{result['patched']['perplexity']:,.3f}" in capsys.readouterr().out


def test_one_token_has_no_perplexity_and_text_prints_as_text(folder, capsys):
    result = result_of(folder, "A")
    assert result["agree"] and result["patched"]["perplexity"] is None
    result["patched"]["continuation"] = "[red]é :smile: [/x]\x1b[2J\x9b\r\u202e\nStock and patched agree"
    comparison_view.show(result)
    shown = "  | [red]é :smile: [/x]\\x1b[2J\\x9b\\r\\u202e\n  | Stock and patched agree\n"
    assert shown in capsys.readouterr().out


@pytest.mark.parametrize(
    ("tokens", "used", "why"),
    [(10, 10, "--tokens sets how many"), (1024, CONTEXT - 8, f"fills the model's context of {CONTEXT}")],
)
def test_a_long_text_is_cut_and_says_why(folder, capsys, tokens, used, why):
    result = result_of(folder, "words " * 100, tokens=tokens)
    assert result["agree"] and result["tokens"] == used and why in result["text_cut"]
    comparison_view.show(result)
    assert f"Only the text's first {used} tokens were used" in capsys.readouterr().out


def test_a_chat_goes_through_the_template(folder):
    assert (
        result_of(folder, "Hi", chat=True)["stock"]["perplexity"]
        == result_of(folder, "Q:Hi A:")["stock"]["perplexity"]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat": True}, "the chat is longer than 32 tokens"),
        ({"new_tokens": CONTEXT}, "has no room for a text"),
    ],
)
def test_what_cannot_fit_the_context_is_refused(folder, options, message):
    with pytest.raises(CommandError, match=message):
        measure_here(Job(str(folder), text="words " * 100, **options), patched=False)


def test_a_checkpoint_without_a_tokenizer_is_refused(folder, tmp_path):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(folder / name)
    with pytest.raises(CommandError, match="tokenizer"):
        measure_here(Job(str(tmp_path), text="words"), patched=False)


@pytest.mark.parametrize(
    ("end", "written_as", "read_as"),
    [
        ("\n", "utf-8", "utf-8"),
        ("\r\n", "utf-8-sig", "utf-8"),
        ("\r", "utf-8", "utf-8"),
        ("\r\n", "utf-16", "utf-16"),
        ("\r\n", "cp1252", "cp1252"),
    ],
)
def test_line_ends_and_marks_leave_the_text_the_same(tmp_path, end, written_as, read_as):
    path = tmp_path / "text"
    path.write_bytes(end.join(LINES).encode(written_as))
    assert inputs.choose_text("model", None, path, read_as, chat=False) == "\n".join(LINES)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"\x89PNG\r\n\x1a\n", "is not utf-8 text"),
        (b"ELF\0\0\0", "binary data"),
        (b"\x01\x02\x03", "binary data"),
        (LINES[0].encode("cp1252"), "name that with --encoding"),
    ],
)
def test_an_unusable_file_is_one_line(tmp_path, content, message):
    path = tmp_path / "my [b]\x1b[2J.txt"
    if content is not None:
        path.write_bytes(content)
    finished = compare(tmp_path, "--text-file", path)
    assert_refused(finished, message)
    assert finished.stderr.count("\n") == 1 and "my [b]\\x1b[2J.txt" in finished.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([".", "--prompt", ""], "the prompt is empty"),
        ([".", "--prompt", "caf\udce9"], "bytes that are not text"),
        ([".", "--text-file", "."], "Is a directory"),
        ([".", "--text-file", __file__, "--encoding", "nope"], "no text encoding"),
        ([".", "--text-file", __file__, "--prompt", "Hi"], "not both"),
        ([".", "--chat"], "--chat needs --prompt or --text-file"),
        (["mla", "--prompt", "Hi"], "no tokenizer"),
    ],
)
def test_unusable_options_are_one_line(arguments, message):
    assert_refused(compare(*arguments), message)
