"""A fine-tune's added tokens are written, spelled and timed as its own."""

import copy
import json
import pickle

import pytest
import whisper

import workbench as wb
from tests.helpers import in_matrix, need
from tests.speech import SAMPLES, TEXT, times
from workbench.models.state import state_of
from workbench.models.whisper.added_tokens import Vocabulary, tokenizer_of

BASE, OLD, NEW = 51865, " consider", " ponder§"
OPTIONS = {"language": "en", "fp16": False, "temperature": 0}


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    """whisper-tiny with a pad token, and a word that has taken over the embedding of one that the clip says."""
    transformers, folder = need("transformers"), tmp_path_factory.mktemp("tuned")
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai/whisper-tiny")
    (old,) = tokenizer.encode(OLD, add_special_tokens=False)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.add_tokens([NEW])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    rows = model.proj_out.weight.data
    rows[BASE + 1], rows[[old, BASE]] = rows[old], rows.mean(0)
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tuned(folder):
    return wb.load_whisper(folder)


@pytest.fixture(scope="module")
def mel(tiny):
    return whisper.log_mel_spectrogram(whisper.pad_or_trim(SAMPLES)).to(tiny.device)


@pytest.fixture(scope="module")
def features(tiny, mel):
    return tiny.encoder(mel[None]).detach()[0]


def renamed(tokens):
    (old,) = whisper.tokenizer.get_tokenizer(True).encode(OLD)
    assert old in tokens
    return [BASE + 1 if token == old else token for token in tokens]


def test_it_writes_transformers_tokens_and_wb_transcribe_spells_them(folder, tuned, mel, features):
    theirs = need("transformers").WhisperForConditionalGeneration.from_pretrained(folder).to(tuned.device)
    generated = theirs.generate(mel[None], language="en", task="transcribe")[0].tolist()
    found = tuned.decode(features, without_timestamps=True, **OPTIONS)
    assert found.tokens == [token for token in generated if not 50257 <= token < BASE]
    assert NEW in found.text
    assert wb.transcribe(theirs, SAMPLES, language="en").text == found.text


@pytest.mark.parametrize("accelerated", [True, *in_matrix(False)])
def test_segments_and_word_times_are_those_of_the_word_that_it_replaces(tiny, tuned, accelerated):
    model, stock = pickle.loads(pickle.dumps(tuned)), copy.deepcopy(tiny)
    wb.accelerate(stock)
    if accelerated:
        patch = wb.accelerate(model)
    found, expected = (each.transcribe(SAMPLES, word_timestamps=True, **OPTIONS) for each in (model, stock))
    assert found["text"] == expected["text"].replace(OLD, NEW)
    tokens, words = (
        [[x for s in each["segments"] for x in s[key]] for each in (found, expected)] for key in ("tokens", "words")
    )
    assert tokens[0] == renamed(tokens[1])
    for ours, theirs in zip(*words, strict=True):
        assert ours == pytest.approx(theirs | {"word": theirs["word"].replace(OLD, NEW)}, abs=1e-3)
    assert not accelerated or (state_of(model).engine and not patch.skipped)


@pytest.mark.parametrize("options", [{"language": None}, *in_matrix({"beam_size": 2}, {"temperature": 0.01})])
def test_both_loops_take_and_give_the_models_own_ids(tiny, tuned, features, options):
    wb.accelerate(fast := copy.deepcopy(tuned))
    options = OPTIONS | {"sample_len": 14} | options
    expected = tiny.decode(features, **options)
    for model in (tuned, fast):
        found = model.decode(features, **options)
        assert (found.tokens, found.language) == (renamed(expected.tokens), "en")
        assert found.no_speech_prob == pytest.approx(expected.no_speech_prob, rel=0.01)
    assert BASE + 1 not in fast.decode(features, suppress_tokens=f"-1,{BASE + 1}", **options).tokens
    by_id, by_text = (fast.decode(features, prompt=each, **options) for each in ([BASE + 1], NEW))
    assert by_id.avg_logprob == by_text.avg_logprob != found.avg_logprob


@pytest.mark.parametrize("method", ["whisper", *in_matrix("workbench")])
def test_align_teacher_forces_the_added_token(tiny, tuned, method):
    found = wb.align(tuned, SAMPLES, TEXT.replace(OLD, NEW), language="en", method=method)
    expected = wb.align(tiny, SAMPLES, TEXT, language="en", method=method)
    assert found.words[8].text == NEW.strip()
    assert times(found) == pytest.approx(times(expected), abs=0.001 if method == "whisper" else 0.3)
    assert method != "whisper" or found.words[8].confidence == pytest.approx(expected.words[8].confidence, abs=0.002)


def test_a_special_token_is_not_text_and_the_longest_spelling_wins(tuned):
    assert tuned.vocabulary == Vocabulary(BASE, ("", NEW))
    (model := copy.copy(tuned)).vocabulary = Vocabulary(BASE, ("", "♪", "♪♪"))
    tokenizer, space = tokenizer_of(model), 220
    assert list(map(model.vocabulary.own, tokenizer.encode("♪♪ ♪"))) == [BASE + 2, space, BASE + 1]
    assert tokenizer.decode(model.vocabulary.reordered([BASE, BASE + 1, BASE - 1])) == "♪"
    assert space not in tokenizer.non_speech_tokens


def beside_the_weights(folder, new, files):
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        (new / name).write_bytes(
            json.dumps(files.pop(name)).encode() if name in files else (folder / name).read_bytes()
        )
    for name, content in files.items():
        (new / name).write_text(json.dumps(content))
    return wb.load_whisper(new)


def test_the_older_files_of_a_tokenizer_are_read(folder, tuned, tmp_path):
    files = {"added_tokens.json": {"<pad>": BASE, NEW: BASE + 1}, "special_tokens_map.json": {"pad_token": "<pad>"}}
    assert beside_the_weights(folder, tmp_path, files).vocabulary == tuned.vocabulary
    listed = {BASE: {"content": "<pad>", "special": True}, BASE + 1: {"content": "x", "special": False}}
    model = beside_the_weights(folder, tmp_path, {"tokenizer_config.json": {"added_tokens_decoder": listed}})
    assert model.vocabulary.spellings == ("", "x")


def test_what_cannot_be_right_is_refused(folder, tuned, features, tmp_path):
    for function in (whisper.transcribe, whisper.decode):
        with pytest.raises(ValueError, match=r"call model\.transcribe or model\.decode"):
            function(tuned, SAMPLES if function is whisper.transcribe else features, **OPTIONS)
    generation = {"no_timestamps_token_id": 50363, "lang_to_id": {"<|en|>": 50259, "<|xx|>": BASE}}
    model = beside_the_weights(folder, tmp_path, {"generation_config.json": generation})
    with pytest.raises(ValueError, match=r"has added languages \(<\|xx\|>\)"):
        model.detect_language(features)
    with pytest.raises(ValueError, match="added token 51866, whose spelling is in none of its files"):
        model.decode(features, sample_len=14, **OPTIONS)
    with pytest.raises(ValueError, match="added token 51866, whose spelling is in none of its files"):
        wb.transcribe(model, SAMPLES, language="en")
    with pytest.raises(ValueError, match="has added 'word' with the id 50364"):
        beside_the_weights(folder, tmp_path, {"added_tokens.json": {"word": 50364}})
