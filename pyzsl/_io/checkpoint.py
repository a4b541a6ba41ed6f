"""Opening a pretrained network. Only safetensors weights are read, and none of its code is run."""

import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from pyzsl._io.pretrained import Pooling, located, split_revision
from pyzsl._io.reading import some

# Of a checkpoint's files, those that it can be loaded from, and its terms of use.
_NEEDED = re.compile(r"(?i).*\.(json|safetensors|txt|model|md)|licen[cs]e.*|notice.*")


def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ValueError(
            "photos and descriptions need the extra `images`: in pyzsl's checkout, run "
            "pip install '.[images]'"
        ) from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


@contextmanager
def _loading(name: str) -> Iterator[Any]:
    """Gives `transformers`, and makes one line of whatever goes wrong."""
    transformers = _transformers()
    try:
        yield transformers
    except Exception as error:  # the hub, the network and each architecture have their own
        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, ImportError | RuntimeError) and re.search(
            "(?i)timm|torchvision", cause
        ):
            needs = "timm, and a" if "timm" in str(error).lower() + name else "a"
            cause = f"it needs {needs} torchvision that was built for this torch"
        raise ValueError(
            f"{name}: cannot be loaded from a folder or the Hugging Face hub ({cause})"
        ) from error


@contextmanager
def running(name: str, what: str) -> Iterator[None]:
    """Names a network that does not take these inputs, or has no such output.

    It runs in float32, whatever autocast the caller is under.
    """
    try:
        with ExitStack() as stack:
            for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(kind, enabled=False))
            yield
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"{name}: cannot make features of {what} ({cause})") from error


def find_file(name: str, path: str) -> Path | None:
    """None if the checkpoint has no such file. A hub that does not answer is an error."""
    if Path(name).is_dir():
        return Path(name, path) if Path(name, path).is_file() else None
    with _loading(name):
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        repository, revision = split_revision(name)
        try:
            return Path(hf_hub_download(repository, path, revision=revision))
        except errors.LocalEntryNotFoundError as error:
            # A mirror may answer with a bare 404, and the cache remembers what the hub lacks.
            cause = error.__cause__
            is_404 = isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404
            if not is_404 and try_to_load_from_cache(repository, path, revision=revision) is None:
                raise
        except errors.EntryNotFoundError:
            pass
    return None


def _folder_of(name: str) -> Path:
    """In the hub's cache, it is named after the commit, and holds what has been loaded."""
    if Path(name).is_dir():
        return Path(name)
    for file in ("config.json", "modules.json"):
        if found := find_file(name, file):
            return found.parent
    raise ValueError(f"{name}: cannot be loaded from a folder or the Hugging Face hub")


def pinned(name: str) -> tuple[str, str | None]:
    """A name on the hub and the commit that it now stands for, or else a folder's full path."""
    if Path(name).is_dir():
        return located(name), None
    return split_revision(name)[0], _folder_of(name).name


def copy_checkpoint(name: str, folder: Path) -> None:
    """Of one that has been loaded. The copy has no links into the hub's cache."""
    source = _folder_of(name)
    for file in sorted(source.rglob("*")):
        inner = file.relative_to(source)
        is_hidden = any(part.startswith(".") for part in inner.parts)
        if file.is_file() and _NEEDED.fullmatch(file.name) and not is_hidden:
            (folder / inner).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / inner)


def read_json(name: str, path: str) -> Any:
    if (file := find_file(name, path)) is None:
        return None
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{name}: {path} is not JSON ({error})") from error


class Checkpoint:
    """One network of `transformers`, and its preprocessing."""

    def __init__(self, name: str, subfolder: str = "") -> None:
        self.name, self._subfolder, self._lacking = name, subfolder, dict[str, Tensor]()
        self._repository, revision = split_revision(name)
        self._options = {"subfolder": subfolder, "trust_remote_code": False}
        self._options |= {} if revision is None else {"revision": revision}
        with _loading(name) as transformers:
            self.config = transformers.AutoConfig.from_pretrained(self._repository, **self._options)

    @property
    def saved_as(self) -> str:
        """The name of the class that wrote the weights."""
        return str((self.config.architectures or [""])[0])

    def image_processor(self) -> Any:
        with _loading(self.name):
            # From 5.4 to 5.17, `transformers.AutoImageProcessor` demands torchvision needlessly.
            from transformers.models.auto.image_processing_auto import AutoImageProcessor

            return AutoImageProcessor.from_pretrained(self._repository, **self._options)

    def tokenizer(self) -> Any:
        reader = "AutoTokenizer"
        # SigLIP's own class needs sentencepiece, and this file gives the same tokens without it.
        if self.config.model_type in ("siglip", "siglip_text_model") and find_file(
            self.name, str(PurePosixPath(self._subfolder, "tokenizer.json"))
        ):
            reader = "PreTrainedTokenizerFast"
        with _loading(self.name) as transformers:
            tokenizer = getattr(transformers, reader).from_pretrained(
                self._repository, **self._options
            )
        # Without its files a tokenizer is made up: of its special tokens, and T5's of a space too.
        if len(tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)) <= 1:
            raise ValueError(f"{self.name}: lacks its tokenizer's vocabulary")
        return tokenizer

    def network(self, architecture: str, device: torch.device) -> Any:
        """As this class of `transformers`. Call `check_weights` before trusting its output."""
        with _loading(self.name) as transformers:
            network, report = getattr(transformers, architecture).from_pretrained(
                self._repository,
                config=self.config,
                use_safetensors=True,
                dtype="float32",
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **self._options,
            )
        network.eval().requires_grad_(False).to(device)
        lacking = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        self._lacking = {
            key: tensor
            for key, tensor in network.state_dict(keep_vars=True).items()
            if key in lacking and tensor.is_floating_point()
        }
        return network

    def check_weights(self, probe: Callable[[], Tensor], pooling: Pooling) -> None:
        """Refuses if the features from `probe` depend on weights that the checkpoint lacks."""
        if pooling == "uniform":
            # A weight that starts as a constant is the same now as when the model was trained.
            self._lacking = {k: w for k, w in self._lacking.items() if w.min() != w.max()}
        if not self._lacking:
            return
        # Should another input reach a weight that the probe does not, `finite` will tell.
        for weight in self._lacking.values():
            weight.fill_(torch.nan)
        parameters = {k: w for k, w in self._lacking.items() if isinstance(w, torch.nn.Parameter)}
        with torch.enable_grad():
            weights = [weight.requires_grad_() for weight in parameters.values()]
            features = probe()
            if features.requires_grad:
                slopes = torch.autograd.grad(features.sum(), weights, allow_unused=True)
                used = [k for k, slope in zip(parameters, slopes, strict=True) if slope is not None]
                raise self._incomplete(used)
        for weight in weights:
            weight.requires_grad_(False)
        self.finite(features)

    def finite(self, features: Tensor) -> Tensor:
        if features.isfinite().all():
            return features
        if self._lacking:
            raise self._incomplete(list(self._lacking))
        raise ValueError(f"{self.name}: gives features that are not finite")

    def _incomplete(self, keys: list[str]) -> ValueError:
        return ValueError(
            f"{self.name}: its features need weights that the checkpoint lacks, or has in another "
            f"shape: {some(keys)}"
        )
