"""From a hub name, a folder or a loaded model to a checked engine."""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from transformer_lens.model_bridge import TransformerBridge

from ..errors import AuditError
from . import hugging_face, native
from .anatomy import Anatomy, config_of
from .check import MIXED_TOLERANCE, Expected, mixed_error, plain_pass, verify
from .host import own_settings
from .id_tokens import id_tokenizer
from .linear import has_fast_bf16
from .model import Engine
from .refusals import check_bridge, reading, running

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """All that a worker needs to load the same model."""

    model: Any  # a hub name, a folder, a TransformerBridge or a Hugging Face model
    revision: str | None = None
    dtype: str = "float32"
    float32: bool = False
    commit: str | None = None  # what `revision` stood for when another process loaded it
    tokenizer: Any = None  # in place of the model's own: loaded, or a name or folder

    @property
    def name(self) -> str:
        if isinstance(self.model, TransformerBridge):
            return str(self.model.cfg.model_name)
        if not isinstance(self.model, str):
            return getattr(self.model, "name_or_path", "") or type(self.model).__name__
        name = Path(self.model).as_posix()
        return f"{name}@{self.revision}" if self.revision else name


@dataclass(frozen=True)
class Model:
    engine: Engine
    tokenizer: Any
    commit: str | None  # on the hub; None for a folder or a loaded model

    def fingerprint(self) -> str:
        """Changes with any weight or setting, wherever the model came from."""
        anatomy = self.engine.anatomy
        settings = {k: v for k, v in anatomy.config.to_dict().items() if not k.startswith("_")}
        digest = xxhash.xxh3_128(json.dumps(settings, sort_keys=True, default=str).encode())
        for weight in anatomy.bridge.original_model.parameters():
            digest.update(weight.detach().reshape(-1).view(torch.uint8).cpu().numpy().data)
        return digest.hexdigest()


@dataclass(frozen=True)
class _Opened:
    bridge: Any
    tokenizer: Any
    expected: Expected | None = None  # taken before bridging where we can, to check that too
    commit: str | None = None


def find_device(name: str | None) -> torch.device:
    present = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    present += ["cuda"] * torch.cuda.is_available() + ["mps"] * torch.backends.mps.is_available()
    name = name or ("cuda" if "cuda" in present else "cpu")
    if name not in present:
        raise AuditError(f"there is no device {name!r} here; choose from {', '.join(present)}")
    return torch.device(name)


@contextmanager
def load(source: Source, device: str | None = None) -> Iterator[Model]:
    """A model that the caller passed stays on its device. It, and torch, are left as they were."""
    stored = isinstance(source.model, str)
    where = find_device(device) if stored else _device_of_loaded(source)
    with own_settings(where), ExitStack() as stack:
        with hugging_face.quiet():
            opened = _read(source, where) if stored else _borrow(source, where)
        bridge = opened.bridge
        _evaluate(bridge, stack)
        with running(config_of(bridge), where):
            engine = _checked_engine(opened, not source.float32 and has_fast_bf16(where))
        given = (x for x in (tokenizer_of(source), opened.tokenizer) if x is not None)
        tokenizer = next(given, None) or id_tokenizer(engine.n_vocab)
        yield Model(engine, tokenizer, opened.commit)


@contextmanager
def in_use(model: Model) -> Iterator[None]:
    """What `load` keeps up while it lasts, for a model that it has given out before."""
    with own_settings(model.engine.device), ExitStack() as stack:
        _evaluate(model.engine.anatomy.bridge, stack)
        yield


def tokenizer_of(source: Source) -> Any:
    """The one given in place of the model's own, if any."""
    given = source.tokenizer
    if isinstance(given, str):
        return hugging_face.named_tokenizer(given)
    if given is not None and not isinstance(given, transformers.PreTrainedTokenizerBase):
        raise AuditError(f"tokenizer is a {type(given).__name__}; give a Hugging Face tokenizer")
    return given


def _evaluate(bridge: Any, stack: ExitStack) -> None:
    for module in [*bridge.modules(), *bridge.original_model.modules()]:
        if module.training:
            module.training = False
            stack.callback(setattr, module, "training", True)


def _checked_engine(opened: _Opened, mixed: bool) -> Engine:
    bridge, cfg = opened.bridge, opened.bridge.cfg
    expected = opened.expected or plain_pass(bridge.original_model, cfg.d_vocab, cfg.n_ctx)
    engine = Engine(Anatomy(bridge, torch.bfloat16 if mixed else torch.float32))
    verify(engine, expected)
    if mixed and not (error := mixed_error(engine, expected.probes)) < MIXED_TOLERANCE:
        log.info(
            f"bf16 distorts a small change to this model by {error:.0%}, so it runs in float32"
        )
        del engine  # with its copies of the weights
        return Engine(Anatomy(bridge, torch.float32))
    return engine


def _read(source: Source, device: torch.device) -> _Opened:
    name, dtype = source.model, getattr(torch, source.dtype)
    in_folder = Path(name).is_dir()
    if in_folder and source.revision:
        raise AuditError(f"{name} is a folder, and only a model on the hub has a --revision")
    with reading(source.name, device):
        if in_folder and native.is_saved_in(Path(name)):
            bridge = native.from_folder(Path(name), device, dtype)
            return _Opened(bridge, hugging_face.tokenizer_in(name, bridge.cfg.tokenizer_name))
        if not in_folder and (repository := native.repository_of(name)):
            commit = source.commit or hugging_face.commit_of(repository, None)
            bridge = native.from_hub(repository, source.revision, device, dtype)
            if hugging_face.commit_of(repository, None) != commit:  # TransformerLens takes the last
                raise AuditError(f"{repository} changed on the hub during the run; start it again")
            return _Opened(bridge, bridge.tokenizer, commit=commit)
        pinned = (
            None if in_folder else hugging_face.commit_of(name, source.commit or source.revision)
        )
        fast = torch.bfloat16 if not source.float32 and has_fast_bf16(device) else torch.float32
        model, tokenizer = hugging_face.read(name, pinned, device, dtype, fast)
    return _bridged(model, tokenizer, pinned, device)


def _borrow(source: Source, device: torch.device) -> _Opened:
    if isinstance(source.model, TransformerBridge):
        check_bridge(source.model)
        return _Opened(source.model, source.model.tokenizer)
    with reading(source.name, device):
        model = hugging_face.shadow(source.model)
    return _bridged(model, None, None, device)


def _bridged(model: Any, tokenizer: Any, commit: str | None, device: torch.device) -> _Opened:
    config = model.config.get_text_config()
    with running(config, device):
        n_ctx = getattr(config, "max_position_embeddings", None)
        expected = plain_pass(model, config.vocab_size, n_ctx)
        return _Opened(hugging_face.bridge(model), tokenizer, expected, commit)


def _device_of_loaded(source: Source) -> torch.device:
    model = source.model
    if isinstance(model, TransformerBridge):
        model = model.original_model
    elif not isinstance(getattr(model, "config", None), transformers.PreTrainedConfig):
        raise AuditError(
            f"model is a {type(model).__name__}; give a name, a folder, a Hugging Face model or a "
            "TransformerBridge"
        )
    if source.revision:
        raise AuditError("the model is already loaded, and only one on the hub has a revision")
    dtypes = {weight.dtype for weight in model.parameters()}
    if source.dtype != "float32" and getattr(torch, source.dtype) not in dtypes:
        raise AuditError(f"a loaded model keeps its dtype; load it in {source.dtype} yourself")
    device, *others = {weight.device for weight in model.parameters()}
    if others or device.type == "meta":
        raise AuditError("the model's weights are offloaded or split; load them onto one device")
    return device
