"""Loads Whisper from OpenAI's or Hugging Face's files. Only tensors and JSON are read, so no pickled code is run."""

import contextlib
import dataclasses
import json
import os
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import whisper
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from whisper.model import ResidualAttentionBlock

from ... import runtime
from .added_tokens import BASE_SIZES, ENGLISH, MULTILINGUAL, V3, Vocabulary, WhisperWithAddedTokens

# maps a file name to its local path, or to None if the model has no such file
FileFinder = Callable[[str], Path | None]

_ALIASES = {"large": "large-v3", "turbo": "large-v3-turbo"}
_DIMENSIONS = {
    "n_mels": "num_mel_bins", "n_vocab": "vocab_size",
    "n_audio_ctx": "max_source_positions", "n_audio_state": "d_model",
    "n_audio_head": "encoder_attention_heads", "n_audio_layer": "encoder_layers",
    "n_text_ctx": "max_target_positions", "n_text_state": "d_model",
    "n_text_head": "decoder_attention_heads", "n_text_layer": "decoder_layers",
}  # fmt: skip
_EMBEDDING = "decoder.token_embedding.weight"
_TIMESTAMP_TOKENS = 1501  # they follow <|notimestamps|>, and end the stock vocabulary
_RENAMES = {
    r"^model\.": "", r"\.layers\.": ".blocks.", r"\.fc1\.": ".mlp.0.", r"\.fc2\.": ".mlp.2.",
    r"\.self_attn": ".attn", r"\.encoder_attn": ".cross_attn", r"\.final_layer_norm": ".mlp_ln",
    r"_layer_norm": "_ln", r"^encoder\.layer_norm": "encoder.ln_post", r"^decoder\.layer_norm": "decoder.ln",
    r"\.q_proj": ".query", r"\.k_proj": ".key", r"\.v_proj": ".value", r"\.out_proj": ".out",
    r"embed_positions\.weight": "positional_embedding", r"embed_tokens": "token_embedding",
}  # fmt: skip


def _read(path: Path) -> dict[str, Any]:
    """Read a dict from a JSON, safetensors or PyTorch file, without running any pickled code."""
    from safetensors.torch import load_file

    try:
        if not path.stat().st_size:
            raise EOFError("it is empty")
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            content = {name: tensor.clone() for name, tensor in load_file(path).items()}  # clone, to free the mmap
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # PyTorch's own message advises running the code
        raise ValueError(f"{path} is not a file of plain tensors, and code in a checkpoint is never run") from None
    except Exception as error:
        raise ValueError(f"{path} is damaged or of another format ({runtime.describe(error)})") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}, not a dict")
    return content


def _base_vocabulary_size(dims: whisper.ModelDimensions, no_timestamps: object) -> int:
    """Return the vocabulary's size before any token was added. `no_timestamps` is the id of that token, if known."""
    # 128 mel bands mean large-v3, even if the generation config was copied from an older model.
    if dims.n_mels == 128 and dims.n_vocab >= V3:
        return V3
    if isinstance(no_timestamps, int) and (size := no_timestamps + 1 + _TIMESTAMP_TOKENS) in BASE_SIZES:
        return size
    return max(ENGLISH, min(dims.n_vocab, MULTILINGUAL))


class _NoInitialisation(TorchFunctionMode):
    """Skips the functions of `nn.init` in this thread, as they would draw from the caller's random generator."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__module__", None) == nn.init.__name__:
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs or {})


def _with_weights(dims: whisper.ModelDimensions, weights: dict[str, Tensor]) -> whisper.Whisper:
    """Build a Whisper from `weights`, sharing those that are already float32.

    The layers are created on the meta device, which skips their random initialisation.
    """
    with _NoInitialisation():
        model = whisper.Whisper(dataclasses.replace(dims, n_vocab=1, n_audio_layer=0, n_text_layer=0))
    with torch.device("meta"):
        for part, width, heads, layers in [
            (model.encoder, dims.n_audio_state, dims.n_audio_head, dims.n_audio_layer),
            (model.decoder, dims.n_text_state, dims.n_text_head, dims.n_text_layer),
        ]:
            part.blocks.extend(ResidualAttentionBlock(width, heads, part is model.decoder) for _ in range(layers))
        model.decoder.token_embedding = nn.Embedding.from_pretrained(torch.empty(dims.n_vocab, width), freeze=False)
    model.load_state_dict({name: tensor.float() for name, tensor in weights.items()}, assign=True)
    model.dims, model.decoder.mask = dims, model.decoder.mask.to(model.device)
    upper_half = torch.arange(dims.n_text_layer) >= dims.n_text_layer // 2  # Whisper's default
    model.alignment_heads = upper_half[:, None].repeat(1, dims.n_text_head).to_sparse()
    return model


def _listed_tokens(files: FileFinder) -> dict[int, dict[str, Any]]:
    """Return the special and added tokens by id, from whichever files transformers saved the tokenizer in."""

    def read(name: str) -> dict[str, Any]:
        return _read(path) if (path := files(name)) else {}

    if tokens := read("tokenizer.json").get("added_tokens"):
        return {token["id"]: token for token in tokens}
    if tokens := read("tokenizer_config.json").get("added_tokens_decoder"):
        return {int(index): token for index, token in tokens.items()}
    special, tokens = json.dumps(read("special_tokens_map.json")), read("added_tokens.json")
    return {index: {"content": text, "special": json.dumps(text) in special} for text, index in tokens.items()}


def _vocabulary(
    source: object, dims: whisper.ModelDimensions, generation: dict[str, Any], files: FileFinder
) -> Vocabulary:
    """Return the model's vocabulary. The tokenizer's files are read only if it may have added tokens."""
    no_timestamps = generation.get("no_timestamps_token_id")
    if no_timestamps and _base_vocabulary_size(dims, no_timestamps) == dims.n_vocab:
        return Vocabulary(dims.n_vocab)
    listed = _listed_tokens(files)
    ids = {token["content"]: index for index, token in listed.items()}
    base = _base_vocabulary_size(dims, no_timestamps or ids.get("<|notimestamps|>"))
    spellings = {index: "" if token.get("special") else token["content"] for index, token in listed.items()}
    for index in range(base - _TIMESTAMP_TOKENS, base):
        if not re.fullmatch(r"(<\|.*\|>)?", text := spellings.get(index, "")):
            raise ValueError(
                f"{source} has added {text!r} with the id {index}, which openai-whisper needs for a timestamp; "
                "use transformers' generate for this model"
            )
    languages = tuple(name for name, index in (generation.get("lang_to_id") or {}).items() if index >= base)
    return Vocabulary(base, tuple(map(spellings.get, range(base, dims.n_vocab))), languages)


def _build_model(
    source: object,
    dimensions: dict[str, int],
    weights: dict[str, Tensor],
    generation: dict[str, Any],
    files: FileFinder,
) -> whisper.Whisper:
    """Build the model, as a `WhisperWithAddedTokens` if it has any. `source` names it in errors."""
    try:
        model = _with_weights(dims := whisper.ModelDimensions(**dimensions), weights)
    except (RuntimeError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"{source} does not hold a whole Whisper ({runtime.describe(error)[:200]})") from error
    vocabulary = _vocabulary(source, dims, generation, files)
    if vocabulary.spellings:
        model.__class__, model.vocabulary = WhisperWithAddedTokens, vocabulary
    elif dims.n_vocab < (needed := vocabulary.base_size):
        runtime.warn_once(f"{source} has {dims.n_vocab} tokens, where openai-whisper needs {needed} to transcribe")
    return model


def _from_openai(path: Path) -> whisper.Whisper:
    checkpoint = _read(path)
    if not {"dims", "model_state_dict"} <= checkpoint.keys():
        raise ValueError(f"{path} is not one of OpenAI's checkpoints; for Hugging Face's files, pass their folder")
    model = _build_model(path, checkpoint["dims"], checkpoint["model_state_dict"], {}, lambda name: None)
    if path.stem in whisper._ALIGNMENT_HEADS:
        with contextlib.suppress(RuntimeError):  # it has an official name, but other dimensions
            model.set_alignment_heads(whisper._ALIGNMENT_HEADS[path.stem])
    return model


def _weights(source: object, files: FileFinder) -> dict[str, Tensor]:
    """Read a Hugging Face checkpoint's tensors, from one file or from shards."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if single_file := files(name):
            return _read(single_file)
        if index := files(f"{name}.index.json"):
            weights: dict[str, Tensor] = {}
            for part in sorted(set(_read(index).get("weight_map", {}).values())):
                if Path(part).name != part or not (shard := files(part)):
                    raise FileNotFoundError(f"{source} lacks {part}, which {index.name} lists")
                weights |= _read(shard)
            return weights
    raise FileNotFoundError(f"{source} has neither model.safetensors nor pytorch_model.bin")


def _from_hugging_face(source: object, files: FileFinder) -> whisper.Whisper:
    if not (path := files("config.json")):
        raise FileNotFoundError(f"{source} has no config.json, so it is not a model in Hugging Face's format")
    config = _read(path)
    if config.get("model_type") != "whisper" or not config.keys() >= set(_DIMENSIONS.values()):
        raise ValueError(f"{source} is not a Whisper in Hugging Face's format: see its config.json")
    generation = _read(path) if (path := files("generation_config.json")) else {}
    return _converted(source, config, _weights(source, files), generation, files)


def from_transformers(model: Any) -> whisper.Whisper:
    """Convert a `WhisperForConditionalGeneration` to a `whisper.Whisper`, sharing the weights if they are float32."""

    def files(name: str) -> Path | None:
        """Find a tokenizer file in the folder or cache that the model came from, as the model has no tokenizer."""
        from huggingface_hub import errors, try_to_load_from_cache

        found: object = Path(origin := model.name_or_path, name)
        if not Path(origin).is_dir():
            with contextlib.suppress(errors.HFValidationError):
                found = try_to_load_from_cache(origin, name, revision=getattr(model.config, "_commit_hash", None))
        return Path(found) if origin and isinstance(found, str | Path) and Path(found).is_file() else None

    config, generation = model.config.to_dict(), model.generation_config.to_dict()
    return _converted("the model", config, model.state_dict(), generation, files).eval()


def _converted(
    source: object, config: dict[str, Any], state: dict[str, Tensor], generation: dict[str, Any], files: FileFinder
) -> whisper.Whisper:
    """Build a `whisper.Whisper` from transformers' config, state dict and generation config."""
    if config.get("activation_function", "gelu") != "gelu":
        raise ValueError(f"{source} uses {config['activation_function']}, and openai-whisper has only GELU")
    weights = {}
    for name, tensor in state.items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor
    output = weights.pop("proj_out.weight", None)
    if output is not None and not torch.equal(output, weights.setdefault(_EMBEDDING, output)):
        raise ValueError(f"{source} has an output layer of its own, and openai-whisper reuses the embedding")
    dimensions = {ours: config[theirs] for ours, theirs in _DIMENSIONS.items()}
    model = _build_model(source, dimensions, weights, generation, files)

    # A distilled model often lists its teacher's alignment heads. If they do not fit, Whisper's default stays.
    heads = generation.get("alignment_heads") or []
    mask = torch.zeros(model.dims.n_text_layer, model.dims.n_text_head, dtype=torch.bool)
    if heads and all(layer in range(len(mask)) and head in range(mask.shape[1]) for layer, head in heads):
        mask[tuple(torch.tensor(heads).T)] = True
        model.alignment_heads = mask.to_sparse()
    return model


def _hub_error(repository: str, failure: BaseException) -> OSError:
    """Translate a failed download into an error that says what to do."""
    from huggingface_hub import errors

    if isinstance(failure, errors.GatedRepoError):
        return PermissionError(f"{repository} is gated: accept its terms on Hugging Face, then run `hf auth login`")
    if isinstance(failure, errors.RepositoryNotFoundError | errors.HFValidationError):
        return FileNotFoundError(
            f"{repository} is neither on this disk nor on Hugging Face; for a private model, run `hf auth login`"
        )
    cause = (failure.__cause__ or failure) if isinstance(failure, errors.LocalEntryNotFoundError) else failure
    if (status := getattr(getattr(cause, "response", None), "status_code", None)) in (401, 403):
        return PermissionError(
            f"{repository} is not in the cache, and Hugging Face refuses it (HTTP {status}). Check your token with "
            "`hf auth whoami`, and any proxy"
        )
    return ConnectionError(
        f"{repository} is neither a folder nor in the cache, and Hugging Face cannot be reached. Connect once to "
        "download it, or pass a folder that holds its config.json and model.safetensors, or a .pt file of "
        f"OpenAI's. The cause: {runtime.describe(cause)}"
    )


def _from_hub(repository: str) -> whisper.Whisper:
    """Load a model from Hugging Face, or from its cache if the hub refuses or cannot be reached."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    failure: Exception | None = None

    def fetch(name: str) -> Path | None:
        """Download one file, or return None.

        Some files are optional, so a failure is kept, and raised only if loading fails. After a failure, only the cache
        is read.
        """
        nonlocal failure
        try:
            return Path(hub.hf_hub_download(repository, name, local_files_only=failure is not None))
        except (errors.EntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError) as error:
            if isinstance(error, errors.LocalEntryNotFoundError) or not isinstance(error, errors.EntryNotFoundError):
                failure = failure or error
        return None

    try:
        return _from_hugging_face(repository, fetch)
    except FileNotFoundError:
        if failure is None:
            raise
        raise _hub_error(repository, failure) from failure


def _load(name: str | os.PathLike[str]) -> whisper.Whisper:
    if isinstance(name, str) and name in whisper.available_models():
        size = _ALIASES.get(name, name)
        downloaded = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "whisper", f"{size}.pt").expanduser()
        if downloaded.is_file():
            try:
                return _from_openai(downloaded)
            except ValueError as error:  # openai-whisper downloads in place, so an interruption leaves half a file
                runtime.warn_once(f"taking {name} from Hugging Face, as {error}")
        return _from_hub(f"openai/whisper-{size.removesuffix('-v1')}")
    path = Path(name).expanduser()
    if name != "" and path.is_dir():
        return _from_hugging_face(path, lambda file: path / file if (path / file).is_file() else None)
    if path.is_file():
        return _from_openai(path)
    if isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and path.suffix != ".pt":
        return _from_hub(name)
    sizes = ", ".join(whisper.available_models())
    raise FileNotFoundError(f"{str(name)!r} is not a file, a folder, a Hugging Face id or a size ({sizes})")


def load_whisper(name: str | os.PathLike[str] = "base", device: torch.device | str | None = None) -> whisper.Whisper:
    """Load a float32 `whisper.Whisper` from a size, a Hugging Face id, a folder in that format, or a `.pt` file.

    A size comes from openai-whisper's own cache if it is there, and else from Hugging Face. The default device is the
    GPU, if there is one.
    """
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"name must be a size, a Hugging Face id or a path, got {type(name).__name__}")
    device = runtime.resolve_device(device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device is {device}, and PyTorch sees no GPU")
    model = _load(name).eval()
    # The model is moved in parts, because its `alignment_heads` is sparse, which some devices do not support.
    model.encoder.to(device)
    model.decoder.to(device)
    return model
