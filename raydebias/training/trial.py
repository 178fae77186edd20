"""One call trains: the same under pytest, in a Tune trial and in a Ray Train worker."""

import dataclasses
import io
import time
from collections.abc import Generator, Iterator

import torch
from PIL import Image
from torch import Tensor

from raydebias.data import sources
from raydebias.errors import InputError, RunError
from raydebias.methods.base import Method
from raydebias.methods.registry import find_method
from raydebias.models.saved import save_model
from raydebias.parallel import PeerLostError, World
from raydebias.spec.plan import portable_name
from raydebias.store import layout
from raydebias.training import checkpoint
from raydebias.training.diagnostics import diagnose
from raydebias.training.evaluation import test_scores, validate
from raydebias.training.features import frozen_encoder
from raydebias.training.hardware import describe_device, with_precision
from raydebias.training.job import End, Epoch, Job, Report
from raydebias.training.loop import train_epoch
from raydebias.training.proxy import Proxy
from raydebias.training.session import Session


def run_job(job: Job, world: World) -> Generator[Report, None, None]:
    """A report for each epoch and then an End. To stop a job early, stop asking for reports."""
    try:
        session = Session(sources.cached(job.dataset), job.spec.model, world)
        if job.kind == "proxy":
            _fit_proxy(job, session)
        else:
            yield from _train(job, session)
    except PeerLostError:
        raise
    except Exception as error:
        yield failure(error)
    else:
        yield End()


def failure(error: Exception) -> End:
    known = isinstance(error, RunError | InputError | OSError)
    message = str(error) if known else f"{type(error).__name__}: {error}"
    # After an accelerator's error, every later job in this process would fail too.
    return End(message, fatal=isinstance(error, InputError | OSError | torch.AcceleratorError))


def _fit_proxy(job: Job, session: Session) -> None:
    proxy = Proxy.fit(session, job.spec.proxy, job.spec.train.precision)
    if session.world.leads:
        proxy.save(job.proxy_folder)
        device = session.world.device
        hardware = {
            "device": describe_device(device),
            "precision": with_precision(job.spec.train, device).precision,
        }
        job.proxy_folder.write_json(layout.PROXY_SUMMARY, proxy.summary(session.dataset) | hardware)


def _train(job: Job, session: Session) -> Iterator[Epoch]:
    spec, world, started = job.spec, session.world, time.perf_counter()
    proxy = Proxy.load(job.proxy_folder, spec.proxy)
    method_class = find_method(spec.method)
    config = method_class.Config(**spec.params)
    method = session.build(method_class, config, spec.train, spec.seed, proxy.predictions("train").to(world.device))
    history = checkpoint.restore(method, job.checkpoint_folder)
    yield from (Epoch(**report) for report in history)
    started -= history[-1]["seconds"] if history else 0
    for index in range(len(history), spec.train.epochs):
        metrics = {f"train/{name}": mean for name, mean in train_epoch(method, index, spec.seed).items()}
        logits = method.run.predict(method.model, session.val.inputs)
        if not logits.isfinite().all():
            raise RunError(f"The model's outputs became nan in epoch {index + 1}. Try a lower train.lr.")
        objective, scores = validate(logits, session.val, proxy, spec.objective)
        metrics |= scores | diagnose(method, session.dataset)
        epoch = Epoch(index + 1, objective, time.perf_counter() - started, metrics, session.stage_curves * (not index))
        history.append(dataclasses.asdict(epoch))
        if world.leads:
            checkpoint.save(method, history, job.checkpoint_folder)
        yield epoch if index else dataclasses.replace(epoch, picture=_picture(method.run.shown))
    # The last epoch gives both the score and the weights: picking the best epoch would fit the noise.
    objective = history[-1]["objective"]
    if world.leads and (job.keep_above is None or objective > job.keep_above):
        _save(job, session, method, objective)
    if job.kind == "final":
        _test(job, session, method, proxy, objective)


def _save(job: Job, session: Session, method: Method, objective: float) -> None:
    spec, shape = job.spec, tuple(session.dataset.info["shape"])
    encoder = frozen_encoder(spec.model.backbone, shape)[0] if spec.model.frozen else method.model.encoder
    card = {
        "classes": session.dataset.classes,
        "backbone": spec.model.backbone,
        "head_width": spec.model.head_width,
        "preprocessing": {"colour": "RGB", "shape": shape, "resize": "squash, bilinear", "scale": [0, 1]},
        "method": portable_name(spec.method),
        "params": spec.params,
        "train": method.run.train.model_dump(),
        "seed": spec.seed,
        "epoch": spec.train.epochs,
        "objective": objective,
    }
    save_model(job.model_folder, encoder, method.model.head, card)


def _test(job: Job, session: Session, method: Method, proxy: Proxy, objective: float) -> None:
    test = session.load("test", session.dataset.unseal_test())
    predictions = method.run.predict(method.model, test.inputs).argmax(dim=1)
    hard = proxy.hard_among(session, test)
    if session.world.leads:
        scores = test_scores(predictions, test, hard.to(predictions.device), session.dataset)
        job.model_folder.write_json(layout.RESULT, {"objective": objective, **scores})


def _picture(rows: Tensor | None) -> bytes | None:
    """Images above, their partners below them, and the mixtures at the bottom, as a PNG."""
    if rows is None:
        return None
    sheet = rows.float().permute(0, 3, 1, 4, 2).flatten(0, 1).flatten(1, 2)
    image = Image.fromarray((sheet * 255).round().clamp(0, 255).to(torch.uint8).cpu().numpy())
    image.thumbnail((1024, 1024))
    image.save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()
