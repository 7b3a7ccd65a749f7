"""`hf:ORG/NAME`: a config.json from the Hugging Face hub, with huggingface_hub's cache, token and offline mode."""

from __future__ import annotations

import re
from pathlib import Path

from ffcli.errors import Error
from ffcli.formats.files import read_file
from ffcli.text import quote

_REPOSITORY = re.compile(r"(?:https?://huggingface\.co/)?(\w[\w.-]*/\w[\w.-]*?)/?")
_FILE_ENDINGS = (".json", ".onnx", ".pt2", ".pt", ".pth", ".safetensors", ".graphml", ".bin", ".gguf")
_LOG_IN = "run `hf auth login`, or set HF_TOKEN"


def hub_hint(name: str) -> str | None:
    """Advice for a name that is no file, if it looks like that of a model on the hub."""
    match = _REPOSITORY.fullmatch(name.replace(":/huggingface", "://huggingface"))  # a Path drops one slash
    if match is None or name.lower().endswith(_FILE_ENDINGS):
        return None
    return f"for the model on the Hugging Face hub, write hf:{match[1]}"


def fetch_config(name: str) -> bytes:
    """The config.json of `ORG/NAME`, or of `ORG/NAME@REVISION`. Nothing else is downloaded."""
    try:
        from huggingface_hub import constants, errors, hf_hub_download
    except ImportError:
        raise Error("reading from the hub needs huggingface_hub", hint="pip install 'ffcli[hub]'") from None

    repository, _, revision = name.strip().strip("/").partition("@")
    try:
        path = hf_hub_download(repository, "config.json", revision=revision or None, library_name="ffcli")
    except errors.HFValidationError:
        raise Error(f"expected a name such as hf:openai-community/gpt2, found {quote(name)}") from None
    except errors.GatedRepoError:
        hint = f"accept its terms at {constants.ENDPOINT}/{repository}; then {_LOG_IN}"
        raise Error("the model is gated, and you have no access to it", hint=hint) from None
    except errors.RepositoryNotFoundError:
        hint = f"check the spelling; for a private model, {_LOG_IN}"
        raise Error("the hub has no such model, or none that you may see", hint=hint) from None
    except errors.RevisionNotFoundError:
        raise Error(f"the model has no branch, tag or commit {quote(revision or 'main')}") from None
    except errors.LocalEntryNotFoundError as error:
        if constants.HF_HUB_OFFLINE:
            hint = "unset HF_HUB_OFFLINE to fetch it"
            raise Error("its config.json is not in the cache, and offline mode is on", hint=hint) from None
        raise _no_answer(error.__cause__ or error) from None
    except errors.EntryNotFoundError:
        hint = "for an adapter or a GGUF file, name the model that it was made from"
        raise Error("the model has no config.json", hint=hint) from None
    except Exception as error:  # those of the HTTP library, which differs between releases, and of the file system
        raise _no_answer(error) from None
    return read_file(Path(path))


def _no_answer(error: BaseException) -> Error:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403):
        return Error(f"the hub refused the request (HTTP {status})", hint=f"the model may need a token: {_LOG_IN}")
    cause = f"HTTP {status}" if status else quote(str(error).strip().partition("\n")[0] or type(error).__name__, 200)
    hint = "check the network, or download the file and name it"
    return Error(f"its config.json is not in the cache, and could not be fetched: {cause}", hint=hint)
