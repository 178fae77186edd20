"""Where a timm model's pretrained weights come from: this machine's cache, or else Hugging Face."""

from pathlib import Path
from typing import Any

from raydebias.errors import RunError

_DEFAULT_FILE = "pytorch_model.bin"
_TOO_MANY_REQUESTS = 429


def cached_weights(name: str) -> dict[str, Any]:
    """timm's `pretrained_cfg_overlay` for weights that are here, or an empty one for those that it can download.

    Left to itself, timm asks the hub even about weights that it has, and retries for minutes.
    """
    import timm
    from huggingface_hub import try_to_load_from_cache

    config = timm.get_pretrained_cfg(name)
    if not config or not config.hf_hub_id:
        return {}
    repository, _, revision = config.hf_hub_id.partition("@")
    files = _file_names(config.hf_hub_filename or _DEFAULT_FILE)
    for file in files:
        cached = try_to_load_from_cache(repository, file, revision=revision or None)
        if isinstance(cached, str):
            # A plain `custom_load` is for the authors' own file, not the hub's.
            return {"file": cached, "custom_load": config.custom_load == "hf"}
    _check_hub_answers(name, repository, revision or None, files[0])
    return {}


def _file_names(listed: str) -> list[str]:
    """Those that timm tries, in its order."""
    if not listed.endswith(".bin"):
        return [listed]
    safe = Path(listed.replace("pytorch_model", "model")).with_suffix(".safetensors")
    return [safe.as_posix(), listed]


def _check_hub_answers(name: str, repository: str, revision: str | None, file: str) -> None:
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import EntryNotFoundError

    try:
        get_hf_file_metadata(hf_hub_url(repository, file, revision=revision), timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except EntryNotFoundError:  # The hub is there, and may have them under the other name.
        return
    except Exception as error:  # The hub's own errors, and those of its HTTP client.
        response = getattr(error, "response", None)
        if getattr(response, "status_code", None) == _TOO_MANY_REQUESTS:
            return  # A cluster's nodes all ask at once, and the download waits its turn.
        raise RunError(
            f"The pretrained weights of {name} are not on this machine, and {constants.ENDPOINT} does not give them: "
            f"{first_line(error)}\n"
            "To work offline, run this on a machine that reaches Hugging Face:\n"
            f"  python -c \"import timm; timm.create_model('{name}', pretrained=True)\"\n"
            f"Then copy models--{repository.replace('/', '--')} from its ~/.cache/huggingface/hub "
            f"to {constants.HF_HUB_CACHE} here."
        ) from error


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
