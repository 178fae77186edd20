"""TensorBoard's event files, written so that its HParams tab is right while a search runs.

A run gives its parameters when it starts. Each write opens and closes the file: no thread, and nothing held back at a
crash.
"""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2, summary_v2
from tensorboard.summary.writer.record_writer import RecordWriter

COLUMNS_FILE = "events.out.tfevents.0.columns"
DEFAULT_COLUMNS = 5  # HParams shows this many parameters at first, and as many metrics.


class BoardRun:
    def __init__(self, folder: Path, name: str = "") -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / (name or f"events.out.tfevents.{time.time():.6f}.{os.getpid()}")
        self.path.write_bytes(b"")
        self._append(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def columns(self, parameters: dict[str, set[Any]], first: Sequence[str], metrics: Sequence[str]) -> None:
        """For all runs. `parameters` has each one's values, or both ends of its range."""
        experiment = api_pb2.Experiment(metric_infos=[{"name": {"tag": tag}} for tag in metrics])
        for name, values in parameters.items():
            # HParams sorts by name, but puts first those that are said to differ.
            info = experiment.hparam_infos.add(name=name, differs=name in first, type=api_pb2.DATA_TYPE_STRING)
            types = set(map(type, values))
            if types <= {int, float}:
                info.type = api_pb2.DATA_TYPE_FLOAT64
            elif types == {bool}:
                info.type = api_pb2.DATA_TYPE_BOOL
            if types in ({str}, {bool}):
                info.domain_discrete.extend(sorted(values))
        self._add_record(metadata.EXPERIMENT_TAG, plugin_data_pb2.HParamsPluginData(experiment=experiment))

    def parameters(self, values: dict[str, Any], name: str) -> None:
        self._add(summary_v2.hparams_pb(values, name))

    def scalars(self, values: dict[str, float], step: int) -> None:
        self._add(Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]), step)

    def picture(self, tag: str, png: bytes, step: int) -> None:
        width = int.from_bytes(png[16:20])
        height = int.from_bytes(png[20:24])
        image = Summary.Image(width=width, height=height, colorspace=3, encoded_image_string=png)
        self._add(Summary(value=[Summary.Value(tag=tag, image=image)]), step)

    def end(self, failed: bool) -> None:
        status = api_pb2.STATUS_FAILURE if failed else api_pb2.STATUS_SUCCESS
        info = plugin_data_pb2.SessionEndInfo(status=status, end_time_secs=time.time())
        self._add_record(metadata.SESSION_END_INFO_TAG, plugin_data_pb2.HParamsPluginData(session_end_info=info))

    def _add_record(self, tag: str, data: Any) -> None:
        value = Summary.Value(tag=tag, metadata=metadata.create_summary_metadata(data), tensor=metadata.NULL_TENSOR)
        self._add(Summary(value=[value]))

    def _add(self, summary: Summary, step: int = 0) -> None:
        self._append(Event(wall_time=time.time(), step=step, summary=summary))

    def _append(self, event: Event) -> None:
        with self.path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())
