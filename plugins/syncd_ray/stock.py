"""Callbacks with the names and arguments of those in `ray.air.integrations`."""

import dataclasses
import glob
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import quote

from syncd.base import decode
from syncd.errors import UsageError
from syncd_ray.callback import SyncdCallback
from syncd_ray.media import MediaOptions
from syncd_ray.options import Options, as_texts

_FOR_CHECKPOINTS = "add SyncdCallback(to=STORE); each run then refers to its checkpoints there"
_AS_SYNCD_DOES = {"mode": "online", "resume": "allow", "allow_val_change": True}
_NO_ENTITY = "wandb:///"
_ASK_FOR_ENTITY = "import wandb; print(wandb.Api(timeout=30).default_entity or '')"


class WandbLoggerCallback(SyncdCallback):
    """Of the arguments for `wandb.init`, it takes `entity`, `job_type`, `notes` and `tags`."""

    def __init__(
        self,
        project: str | None = None,
        group: str | None = None,
        api_key_file: str | None = None,
        api_key: str | None = None,
        excludes: Sequence[str] | None = None,
        log_config: bool = False,
        upload_checkpoints: bool = False,
        save_checkpoints: bool = False,
        upload_timeout: float | None = None,
        video_kwargs: Mapping[str, Any] | None = None,
        image_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if upload_checkpoints or save_checkpoints:
            _refuse("save_checkpoints" if save_checkpoints else "upload_checkpoints",
                    _FOR_CHECKPOINTS)  # fmt: skip
        if (mode := os.getenv("WANDB_MODE") or "online") != "online":
            _refuse(f"WANDB_MODE={mode}", "unset it; rows wait on disk while W&B is out of reach")
        if not (project := project or os.getenv("WANDB_PROJECT_NAME")):
            raise UsageError("no W&B project is given", "give project=, or set WANDB_PROJECT_NAME")
        entity = kwargs.pop("entity", None) or os.getenv("WANDB_ENTITY", "")
        labels = {
            "group": group or os.getenv("WANDB_GROUP_NAME"),
            "job_type": kwargs.pop("job_type", None),
            "notes": kwargs.pop("notes", None),
            "tags": ",".join(as_texts(kwargs.pop("tags", None))),
        }
        for name, value in kwargs.items():
            if value not in (None, _AS_SYNCD_DOES.get(name)):
                _refuse(name)
        options = Options(
            track=(_url(f"wandb://{quote(entity)}/{quote(project)}", labels),),
            log_config=log_config,
            media=_media_options(dict(image_kwargs or {}), dict(video_kwargs or {})),
            upload_timeout=upload_timeout,
            daemon={"exclude_key": tuple(map(glob.escape, as_texts(excludes)))},
        )
        key = _api_key(api_key, api_key_file)
        self._configure(options, {"WANDB_API_KEY": key} if key else None)

    def _complete(self, options: Options) -> Options:
        (url,) = options.track
        if url.startswith(_NO_ENTITY):
            url = f"wandb://{quote(_default_entity())}/{url.removeprefix(_NO_ENTITY)}"
        return dataclasses.replace(options, track=(url,))


class MLflowLoggerCallback(SyncdCallback):
    """`registry_uri` has no effect, since neither this nor Ray's callback registers a model."""

    def __init__(
        self,
        tracking_uri: str | None = None,
        *,
        registry_uri: str | None = None,
        experiment_name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        tracking_token: str | None = None,
        save_artifact: bool = False,
        log_params_on_trial_end: bool = False,
    ) -> None:
        if save_artifact:
            _refuse("save_artifact", _FOR_CHECKPOINTS)
        if not (experiment := experiment_name or os.getenv("MLFLOW_EXPERIMENT_NAME")):
            raise UsageError(
                "no MLflow experiment is named",
                "give experiment_name=, or set MLFLOW_EXPERIMENT_NAME",
            )
        settings = {
            "uri": tracking_uri,
            "params": "last" if log_params_on_trial_end else None,
            **{f"tag.{name}": str(value) for name, value in (tags or {}).items()},
        }
        self._configure(
            Options(track=(_url(f"mlflow://{quote(experiment)}", settings),)),
            {"MLFLOW_TRACKING_TOKEN": tracking_token} if tracking_token else None,
        )


def _refuse(name: str, remedy: str = "leave it out") -> NoReturn:
    raise UsageError(f"syncd cannot honour {name}", remedy)


def _url(place: str, options: Mapping[str, str | None]) -> str:
    # What marks a password in a URI stays as it is, so that it is recognised and masked.
    pairs = [f"{quote(name)}={quote(text, safe='/:@=?')}" for name, text in options.items() if text]
    return f"{place}?{'&'.join(pairs)}" if pairs else place


def _media_options(image: dict[str, Any], video: dict[str, Any]) -> MediaOptions:
    options = MediaOptions(
        image.pop("caption", None), video.pop("caption", None), video.pop("fps", None) or 4
    )
    for name in image:
        _refuse(f"image_kwargs[{name!r}]", "report a wandb.Image that is made with it")
    for name, value in video.items():
        if (name, value) != ("format", "gif"):
            _refuse(f"video_kwargs[{name!r}]", "report a wandb.Video that is made with it")
    return options


def _api_key(key: str | None, file: str | None) -> str | None:
    if key and file:
        raise UsageError("api_key and api_key_file contradict each other", "give one of them")
    try:
        return decode(Path(file).expanduser().read_bytes()).split()[0] if file else key
    except IndexError:
        raise UsageError(f"the api_key_file {file} is empty", "put the key in it") from None
    except OSError as error:
        raise UsageError(f"cannot read api_key_file: {error}", "correct the path") from None


def _default_entity() -> str:
    """Asked in another process, since the SDK would keep a server running in the driver."""
    answer = subprocess.run(
        [sys.executable, "-c", _ASK_FOR_ENTITY],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
        env={**os.environ, "WANDB_ERROR_REPORTING": "false"},
    )
    if answer.returncode or not answer.stdout.split():
        cause = "".join(answer.stderr.strip().splitlines()[-1:]) or "the account has none"
        raise UsageError(
            f"cannot learn the default W&B entity: {cause}",
            "check WANDB_API_KEY, or give entity=",
        )
    return answer.stdout.split()[-1]
