"""Token ids, against worked examples and llama.cpp's, and chat templates."""

from collections import Counter
from itertools import pairwise

import pytest
from support.language_models import TEXT, Tiny, byte_level, ids_by_llama_cpp, sentencepiece

import tilework as tw
from tilework.language.chat import ChatTemplate
from tilework.language.vocabulary import PRE_TOKENIZERS

HELLO = [{"role": "user", "content": "<é>"}]


def opened(vocabulary, folder):
    return tw.LanguageModel(Tiny(layers=1, vocabulary=vocabulary).save(folder), device="reference")


def merges_of(parts):
    """Learnt with no regard for words, so that only a pre-tokenizer keeps them from applying."""
    merges = [*dict.fromkeys(pairwise(parts))][::2]
    for _ in range(150):
        ((pair, _),) = Counter(pairwise(parts)).most_common(1)
        merges.append(pair)
        joined = []
        for part in parts:
            is_pair = joined and (joined[-1], part) == pair
            joined[-1:] = [joined[-1] + part] if is_pair else [*joined[-1:], part]
        if len(parts := joined) < 30:
            break
    return list(dict.fromkeys(merges))


def test_byte_level_ids(tmp_path):
    model = opened(byte_level(), tmp_path)
    the, spaces, twelve, space = 261, 262, 263, 3 + 32
    assert model.encode("   the12<|im_end|>é") == [spaces, the, twelve, 2, 3 + 0xC3, 3 + 0xA9]
    assert model.decode(model.encode(TEXT)) == TEXT.replace("<|im_end|>", "")
    assert opened(byte_level(pre="qwen2"), tmp_path).encode(" 12") == [space, 3 + 49, 3 + 50]
    assert opened(byte_level(pre="llama-bpe"), tmp_path).encode("12") == [1, twelve]


@pytest.mark.parametrize("pre", ["gpt-2", "llama-bpe"])
def test_short_texts_get_the_ids_of_the_whole_vocabulary(pre, tmp_path):
    letters = byte_level()["tokenizer.ggml.tokens"][3:]
    merges = list(map(" ".join, merges_of([letters[byte] for byte in TEXT.encode()])))
    fresh, used = (opened(byte_level(merges, pre), tmp_path) for _ in range(2))
    used.encode("long " * 1000)
    texts = ["", "<|im_end|>", "z", TEXT, *(TEXT[i : i + 25] for i in range(0, len(TEXT), 20))]
    assert list(map(fresh.encode, texts)) == list(map(used.encode, texts))


def test_sentencepiece_ids(tmp_path):
    scores = {"▁": -9, "a": -9, "▁a": -1, "▁▁": -5, "▁▁▁": -5, "▁▁▁▁": -5}
    model = opened(sentencepiece(scores), tmp_path)
    # Equal scores join from the left, so a run grows by one space at a time.
    assert model.encode("      a") == [1, 264, 262, 261]
    assert model.encode("é</s>a") == [1, 259, 3 + 0xC3, 3 + 0xA9, 2, 261]
    assert model.decode(model.encode(" a  é🙂")) == " a  é🙂"


@pytest.mark.slow
@pytest.mark.parametrize("pre", [*PRE_TOKENIZERS, "sentencepiece"])
def test_ids_equal_those_of_llama_cpp(pre, tmp_path):
    if pre == "sentencepiece":
        characters = list(TEXT.replace(" ", "▁"))
        pieces = dict.fromkeys([*characters[:60], *map("".join, merges_of(characters))])
        vocabulary = sentencepiece({x: -(i // 7) for i, x in enumerate(pieces)})
    else:
        letters = byte_level()["tokenizer.ggml.tokens"][3:]
        merges = merges_of([letters[byte] for byte in TEXT.encode()])
        vocabulary = byte_level(list(map(" ".join, merges)), pre)
    model = opened(vocabulary, tmp_path)
    assert model.encode(TEXT) == ids_by_llama_cpp(tmp_path / "tiny.gguf", TEXT, tmp_path)


def test_a_template_has_what_transformers_gives():
    source = (
        "{{ bos_token }}\n  {% for m in messages %}\n{% generation %}{{ m | tojson }}"
        "{% endgeneration %}{{ loop.length }}{% break %}{% endfor %}{{ strftime_now('%%') }}"
        "{% if tools is not none %}Tools{% endif %}"
    )
    text = ChatTemplate(source, {"bos_token": "<s>"}).render(HELLO)
    assert text == '<s>\n{"role": "user", "content": "<é>"}1%'
    with pytest.raises(tw.InputError, match="roles must alternate"):
        ChatTemplate("{{ raise_exception('roles must alternate') }}", {}).render(HELLO)


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__ }}",
        "{{ messages.append(1) }}",
        "{% include 'other' %}",
        "{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{{ 'a' * 10 ** 10 }}",
        "{% if %}",
    ],
)
def test_a_template_stays_in_its_sandbox(source):
    with pytest.raises(tw.ModelError, match="chat template"):
        ChatTemplate(source, {}).render(HELLO)
