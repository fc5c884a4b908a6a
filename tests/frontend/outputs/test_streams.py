"""What a reader sees of a run of tokens. Expected text comes from the tokenizer libraries' own decoders."""

import asyncio
import functools
import json

import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from jaxserve import UnavailableError
from jaxserve.config.settings import Config
from jaxserve.frontend.inputs.processor import InputProcessor
from jaxserve.frontend.inputs.served_model import open_model
from jaxserve.frontend.outputs.choice import ChoiceStream
from jaxserve.frontend.outputs.request_stream import RequestStream
from jaxserve.frontend.outputs.stop_strings import StopStrings
from jaxserve.frontend.outputs.write_scheduler import WriteScheduler
from jaxserve.tokenizer import detokenizer
from jaxserve_client.replies import join
from jaxserve_client.requests import checked_request
from tests.support.checkpoints import CHECKPOINTS, PLAIN, copy, expected

BOTH_KINDS = ["llama3-tiny", "mistral-tiny"]
texts = st.text(st.sampled_from("ab e\n.我们龙é🙂👍🏽"), max_size=20)


@functools.cache
def model(name):
    return open_model(Config(model=str(CHECKPOINTS / name)))


def library_decode(path, ids):
    library = tokenizers.Tokenizer.from_file(str(path))
    return (library.compile() if hasattr(library, "compile") else library).decode(ids)


def opened(name, prompt, count, **keywords):
    request = checked_request([prompt], {"max_tokens": count, **keywords})
    [[engine_request]] = InputProcessor(model(name), 512, 20, None).make_engine_requests(request, [prompt])
    stream = ChoiceStream(engine_request, request.sampling, model(name).tokenizer)
    return stream, RequestStream("id", [[stream]], request.sampling, model(name).tokenizer, WriteScheduler())


def chunks(name, prompt, tokens, **keywords):
    """What a reader gets who keeps up with every token."""

    async def read():
        (stream, request_stream), got = opened(name, prompt, len(tokens), **keywords), []
        for token in tokens:
            if not stream.finish_reason:
                stream.push(token, None)
                request_stream.on_update(stream)
                got.append(await anext(request_stream))
        return got

    return asyncio.run(read())


def reply_to(text, **keywords):
    return chunks("llama3-tiny", [634], model("llama3-tiny").tokenizer.encode(text, False), **keywords)


@pytest.mark.parametrize("name", PLAIN)
def test_the_reference_ids_decode_to_the_reference_text(name):
    for case in expected(name)["tokenizer"]["texts"]:
        assert detokenizer.decode(model(name).tokenizer, case["token_ids"], skip_special_tokens=True) == case["decoded"]


@given(tokens=st.lists(st.integers(0, 633), min_size=1, max_size=30))
def test_chunks_of_any_byte_level_tokens_join_to_the_librarys_text(tokens):
    wanted = library_decode(CHECKPOINTS / "llama3-tiny" / "tokenizer.json", tokens)
    assert join(chunks("llama3-tiny", [634], tokens)).text == wanted


@given(tokens=st.lists(st.integers(259, 703), min_size=1, max_size=30))
def test_chunks_of_any_sentencepiece_tokens_join_to_the_librarys_text(tokens):
    library = sentencepiece.SentencePieceProcessor(model_file=str(CHECKPOINTS / "mistral-tiny" / "tokenizer.model"))
    assert join(chunks("mistral-tiny", [1], tokens)).text == library.decode(tokens)


@pytest.mark.parametrize("decoder", ["sequence", "metaspace"])
def test_a_sentencepiece_style_tokenizer_json_decodes_as_its_library_does(tmp_path, decoder):
    steps = [{"type": "ByteFallback"}, {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]
    decoders = {
        "sequence": {
            "type": "Sequence",
            "decoders": [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, *steps],
        },
        "metaspace": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
    }
    vocab = {piece: index for index, piece in enumerate(["▁one", "▁two", "s", *(f"<0x{b:02X}>" for b in range(256))])}
    path = copy("mistral-tiny", tmp_path) / "tokenizer.json"
    bpe = {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True}
    path.write_text(json.dumps({"version": "1.0", "added_tokens": [], "decoder": decoders[decoder], "model": bpe}))
    ids = [0, 1, 2, *([3 + 0xC3, 3 + 0xA9] if decoder == "sequence" else []), 0]
    assert detokenizer.decode(model(path.parent).tokenizer, ids, skip_special_tokens=True) == library_decode(path, ids)


@pytest.mark.parametrize("name", BOTH_KINDS)
@given(text=texts.filter(bool), data=st.data())
def test_wherever_the_prompt_ends_the_reply_is_the_rest_of_the_text(name, text, data):
    """Also in the middle of a character, which the reply then holds whole, and before a word's space."""
    ids = model(name).tokenizer.encode(text, True)
    cut = data.draw(st.integers(1, len(ids) - 1))
    before = detokenizer.decode(model(name).tokenizer, ids[:cut], skip_special_tokens=True).rstrip("\ufffd")
    got = chunks(name, ids[:cut], ids[cut:])
    assert before + join(got).text == text
    assert not any("\ufffd" in chunk.text for chunk in got)


def test_a_character_that_the_prompt_cut_off_is_not_the_replys_but_one_that_the_reply_cut_off_is():
    dragon, letter = [165, 122, 247], 64
    assert join(chunks("llama3-tiny", [634, *dragon[:2]], [letter])).text == "a"
    assert join(chunks("llama3-tiny", [634, *dragon[:2]], [639])).text == ""
    assert join(chunks("llama3-tiny", [634], [letter, *dragon[:2]])).text == "a\ufffd"


@given(
    pieces=st.lists(st.text("abc", max_size=4), max_size=12),
    stops=st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=3),
    include=st.booleans(),
)
def test_text_is_held_only_while_it_may_become_a_stop_string(pieces, stops, include):
    matcher, seen, sent = StopStrings(stops, include_in_output=include), "", ""
    for piece in pieces:
        seen += piece
        text, stop = matcher.push(piece)
        sent += text
        first_end = next((end for end in range(len(seen) + 1) if seen[:end].endswith(tuple(stops))), None)
        if first_end is not None:
            assert stop == max((each for each in stops if seen[:first_end].endswith(each)), key=len)
            assert sent == seen[: first_end if include else first_end - len(stop)]
            return
        held = max(size for each in stops for size in range(len(each)) if seen.endswith(each[:size]))
        assert (stop, sent) == (None, seen if include else seen[: len(seen) - held])
    assert sent + matcher.flush() == seen


def test_a_stop_string_that_starts_inside_a_token_and_spans_others_never_reaches_the_reader():
    reply = join(reply_to("The harbour wakes before the town does", stop=["kes befo"]))
    assert (reply.text, reply.finish_reason, reply.stop_reason) == ("The harbour wa", "stop", "kes befo")


@pytest.mark.parametrize(("ending", "finish"), [("", "length"), ("<|eot_id|>", "stop")])
def test_held_text_is_released_at_the_end(ending, finish):
    got = reply_to("the town" + ending, stop=["town hall"])
    assert (join(got).text, got[-1].text[-4:], got[-1].finish_reason) == ("the town", "town", finish)


@pytest.mark.parametrize("end", ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"])
def test_any_end_token_ends_the_reply_and_counts_as_a_token(end):
    reply = join(reply_to(f"a{end}b"))
    assert (reply.text, reply.finish_reason, reply.stop_reason, reply.usage.completion_tokens) == ("a", "stop", None, 2)


@pytest.mark.parametrize("skip", [True, False])
def test_a_special_token_works_as_a_stop_string(skip):
    reply = join(
        reply_to("a<|end_header_id|>b<|start_header_id|>c", stop=["<|start_header_id|>"], skip_special_tokens=skip)
    )
    assert (reply.text, reply.stop_reason) == ("ab" if skip else "a<|end_header_id|>b", "<|start_header_id|>")


@pytest.mark.parametrize(("include", "text"), [(False, "a"), (True, "ab")])
def test_a_stop_id_ends_the_reply(include, text):
    reply = join(chunks("llama3-tiny", [634], [64, 65, 66], stop_token_ids=[65], include_stop_str_in_output=include))
    assert (reply.text, reply.token_ids, reply.stop_reason) == (text, [64, 65], 65)


def test_an_id_that_the_tokenizer_lacks_has_no_text():
    reply = join(chunks("qwen2-tiny", [639], [64, 639, 65]))
    assert (reply.text, reply.token_ids) == ("ab", [64, 639, 65])


def test_a_slow_reader_gets_one_merged_chunk_and_then_the_error():
    async def read():
        stream, request_stream = opened("llama3-tiny", [634], 10)
        for token in (64, 65, 66):
            stream.push(token, None)
            request_stream.on_update(stream)
        assert stream.engine_request().output == [64, 65, 66]
        request_stream.fail(UnavailableError("gone"))
        assert (await anext(request_stream)).text == "abc"
        with pytest.raises(UnavailableError):
            await anext(request_stream)

    asyncio.run(read())


def test_no_stop_string_counts_before_min_tokens():
    reply = join(chunks("llama3-tiny", [634], [64, 65, 64, 65, 66], stop=["ab"], min_tokens=3))
    assert (reply.text, reply.stop_reason) == ("ab", "ab")
    reply = join(chunks("llama3-tiny", [634], [64, 66, 66], stop=["a", "abb"], min_tokens=1))
    assert (reply.text, reply.finish_reason) == ("acc", "length")


@pytest.mark.parametrize(
    ("name", "spaced", "text"),
    [("mistral-tiny", True, "a <s> b"), ("mistral-tiny", False, "a<s>b"), ("llama3-tiny", True, "a<|begin_of_text|>b")],
)
def test_only_a_slow_tokenizer_sets_special_tokens_off_by_spaces(name, spaced, text):
    ids = {piece: token for token, piece in model(name).tokenizer.pieces.items()}
    tokens = [ids[b"a"], *model(name).tokenizer.encode("", True), ids[b"b"]]
    assert (
        join(chunks(name, tokens[:1], tokens, skip_special_tokens=False, spaces_between_special_tokens=spaced)).text
        == text
    )
